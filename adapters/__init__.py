"""This folder knows the model families, finds and loads bases, and reads, writes and applies adapters."""
