"""The queue, the batching policy, replicas, swap and statistics."""

from rowcall.engine.api import Engine

__all__ = ["Engine"]
