"""Safety adapters for the text that image models draw."""
