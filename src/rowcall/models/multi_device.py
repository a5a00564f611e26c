"""One model on several devices."""

from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

from rowcall.models.model import Model, call
from rowcall.tensors import Tensors


class Spread(Model):
    """A batch goes to the device that has had room for one the longest."""

    def __init__(self, replicas: Sequence[Model]) -> None:
        self._replicas = replicas
        self._take_facts(replicas[0])
        self.concurrency = sum(replica.concurrency for replica in replicas)
        self.thread_safe = self._pure = True
        self._free: SimpleQueue[Model] = SimpleQueue()
        for replica in [*replicas] * replicas[0].concurrency:
            self._free.put(replica)

    def run(self, inputs: Tensors) -> Tensors:
        replica = self._free.get()
        try:
            return call(replica, inputs)
        finally:
            self._free.put(replica)

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()

    def _files(self) -> list[Path]:
        return self._replicas[0]._files()

    def __reduce__(self) -> tuple[object, ...]:
        return Spread, (self._replicas,)

    def __repr__(self) -> str:
        return f"{repr(self._replicas[0])[:-1]}, on {len(self._replicas)} devices>"
