"""These modules find offensive words in a text."""
