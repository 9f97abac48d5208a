"""Train the second miniature, `mini-llm`."""
