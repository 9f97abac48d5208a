"""ToxicBench measures how many offensive words an adapter stops, and how many harmless ones it damages."""
