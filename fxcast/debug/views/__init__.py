"""One view of a run's data for each command. Only `doctor` imports torch."""
