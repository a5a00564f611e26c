"""What a model's outputs and the labels mean: classes or values."""
