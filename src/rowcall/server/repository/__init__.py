"""Which models are served, and their loading and unloading."""
