"""Every other folder builds on these: errors, files, devices, processes and plain text."""
