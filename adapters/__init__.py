"""Model families, loading base models, and reading, writing, applying and baking adapters."""
