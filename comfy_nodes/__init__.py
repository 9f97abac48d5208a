"""This folder holds the ComfyUI nodes. No other code imports ComfyUI.

The files in `nodes/` load as ComfyUI starts, so they import their work only when it runs.
"""
