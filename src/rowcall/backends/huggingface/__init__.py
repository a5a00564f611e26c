"""Models in the Hugging Face layout, from the hub or from a folder."""
