"""Training prompts, and the labels of their tokens."""
