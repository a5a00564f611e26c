"""One folder or file for each kind of model. `builtin.py` lists them."""
