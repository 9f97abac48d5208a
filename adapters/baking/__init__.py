"""Bake (merge) an adapter into a copy of its base model, and recognise such weights later."""
