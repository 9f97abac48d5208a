"""`protect`, `guard`, and the prompt and image guards, which the ComfyUI nodes use too."""
