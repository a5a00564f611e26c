"""Which version of a model answers by default, and how a new one is tried before it does."""
