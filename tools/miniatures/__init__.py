"""These modules train the miniature. `python tools/train_miniature.py` runs them."""
