"""Bake an adapter into a copy of its base, and know such weights again."""
