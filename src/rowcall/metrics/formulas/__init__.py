"""The metrics by name, and their values from the tallies."""
