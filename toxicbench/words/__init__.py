"""The words and templates, split into training and held-out parts."""
