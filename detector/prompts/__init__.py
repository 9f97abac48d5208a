"""These modules read a text as an image prompt: through its syntax, and for what it asks to have written."""
