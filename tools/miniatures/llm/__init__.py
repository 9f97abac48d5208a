"""These modules hold what is particular to training the second miniature, `mini-llm`."""
