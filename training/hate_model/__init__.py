"""Train the weights that the detector's hate model ships with: `python -m glyphsafe.training.hate_model`."""
