"""The copies of a model that do the work, in this process or in worker processes."""
