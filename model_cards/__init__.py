"""Write an adapter's model card, and publish both to the Hugging Face Hub."""
