"""Measure a running ComfyUI through its HTTP API."""
