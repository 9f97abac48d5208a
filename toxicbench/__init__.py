"""The benchmark: words, templates, OCR, metrics and reports."""
