"""Find the attention layers that decide which text is drawn."""
