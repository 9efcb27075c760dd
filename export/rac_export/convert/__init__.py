"""From a run's graphs to files that engines load."""
