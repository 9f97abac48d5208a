"""Methods that make an adapter, and the recipe of the miniature."""
