"""`rowcall.split`: cut a model, write its stages, and hold them against the whole."""

from rowcall.splitting.job import split

__all__ = ["split"]
