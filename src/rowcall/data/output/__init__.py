"""From a model's outputs to a file."""
