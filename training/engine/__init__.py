"""The training loop, checkpoints, the cache, progress and memory estimates."""
