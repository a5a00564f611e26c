"""One folder or file for each kind of model. `models/registry.py` lists them."""
