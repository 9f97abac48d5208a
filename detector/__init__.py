"""The detector finds offensive words in text and in images. It needs neither diffusers nor an adapter."""
