"""The queue, the batching policy, replicas, swap and statistics."""

from rowcall.engine.engine import Engine

__all__ = ["Engine"]
