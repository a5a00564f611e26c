"""JSON Lines, and arrays of objects."""
