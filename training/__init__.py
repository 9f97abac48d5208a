"""This folder trains adapters, and also the miniature that they are tried on."""
