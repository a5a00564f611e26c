"""The raw signature of an image model: a file's bytes in, through the steps that it was trained with."""
