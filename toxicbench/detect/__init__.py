"""Finding offensive text: the policy and OCR."""
