"""The miniature is a small Stable Diffusion 3 that really draws words. docs/miniature.md describes it."""
