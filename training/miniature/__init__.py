"""The recipe that trains the miniature: `python -m glyphsafe.training.miniature --help`."""
