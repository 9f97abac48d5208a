"""What every other folder builds on: errors, files, devices, processes and plain text."""
