"""The raw method of an image model: a file's bytes in, through the steps that it was trained with."""
