"""Model families, bases, and the adapter file."""
