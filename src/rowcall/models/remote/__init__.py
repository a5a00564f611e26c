"""A model on another host."""

from rowcall.models.remote.model import RemoteModel

__all__ = ["RemoteModel"]
