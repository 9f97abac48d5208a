"""These modules train the miniature. `python -m glyphsafe.training.miniature` runs them."""
