"""A model on another host."""

from rowcall.backends.remote.model import RemoteModel

__all__ = ["RemoteModel"]
