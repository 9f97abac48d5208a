"""Turn measured pictures into a report and its files."""
