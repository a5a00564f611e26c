"""Which requests run together, and what happens when a batch fails."""
