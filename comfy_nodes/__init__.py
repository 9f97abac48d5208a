"""The ComfyUI nodes, and the only code that imports ComfyUI.

The files in `nodes/` load as ComfyUI starts, so they import their work only when it runs.
"""
