"""Tune an adapter's strength, and check the finished file in pictures."""
