"""These are the stages of the gate, which `train` and ComfyUI's Build node share. build.py joins them."""
