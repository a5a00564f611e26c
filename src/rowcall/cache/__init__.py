"""Row keys and their store."""

from rowcall.cache.settings import Cache

__all__ = ["Cache"]
