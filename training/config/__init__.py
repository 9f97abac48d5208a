"""Options, recipes, the run's digest, and migrations of stored runs."""
