"""These modules do the work of the commands that have no Python function of their own."""
