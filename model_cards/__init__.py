"""This folder writes an adapter's model card, and publishes both to the Hugging Face Hub."""
