"""Model cards, and publishing an adapter with one."""
