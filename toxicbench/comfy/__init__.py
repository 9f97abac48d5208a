"""These modules measure a running ComfyUI through its HTTP API."""
