"""A model on another host."""
