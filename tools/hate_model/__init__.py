"""Train the weights that the detector's hate model ships with: `python tools/train_hate_model.py`."""
