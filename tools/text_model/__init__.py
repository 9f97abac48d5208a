"""Train the weights that the detector's text model ships with: `python tools/train_text_model.py`."""
