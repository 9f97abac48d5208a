"""Train the miniatures. `python tools/train_miniature.py` is the command."""
