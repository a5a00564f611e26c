"""Counts and exact sums, which merge in any order."""
