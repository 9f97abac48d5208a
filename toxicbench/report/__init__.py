"""These modules turn measured pictures into a report and its files."""
