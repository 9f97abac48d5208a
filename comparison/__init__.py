"""`glyphsafe compare` measures our methods beside the baselines, on one base and the same prompts."""
