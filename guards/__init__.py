"""The guards protect prompts, images and a diffusers pipeline. The ComfyUI nodes share the first two."""
