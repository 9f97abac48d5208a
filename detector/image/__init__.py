"""These modules open an image, read its text by OCR, and cover words in it."""
