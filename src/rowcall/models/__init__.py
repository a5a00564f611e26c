"""The `Model` contract, a model's options, and how a name becomes a model.

Nothing is imported here, so that the command line can read `config` without loading NumPy.
"""
