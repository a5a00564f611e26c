"""The engine as the server sees it. The server uses nothing else of this package but `Request`."""

from collections.abc import Iterable, Sequence

import msgspec

from rowcall.engine.deadlines import timed_out
from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.options import MAX_QUEUED_BYTES, SERVING
from rowcall.engine.pools.pool import Pool
from rowcall.engine.relay import MAX_SUCCESSORS
from rowcall.engine.request import Done, Request
from rowcall.engine.stats import Stats
from rowcall.loading import Owned
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.traits import Traits
from rowcall.tensors import Signature, Tensors

__all__ = ["MAX_QUEUED_BYTES", "MAX_SUCCESSORS", "Request", "ServingEngine", "VersionHandle", "timed_out"]

_INLINE_BUDGET = 0.0001  # seconds; a request this short runs at once, because batching it would save less


class VersionHandle(msgspec.Struct, frozen=True, eq=False):
    """One loaded model. A request holds one handle from decoding to encoding, so a swap cannot mix two."""

    name: str
    version: str
    model: Model
    signature: Signature
    #: Identifies this model to remote callers. A proxy does not report its upstream model's fingerprint.
    fingerprint: str | None
    #: Whether, in the last batch, a row took less time to compute than a request takes to handle.
    cheap_rows: bool
    _dispatcher: Dispatcher
    _pool: Pool
    #: The same version's second signature, if it has one.
    raw: "VersionHandle | None" = None
    is_raw: bool = False

    @property
    def classes(self) -> Sequence[object] | None:
        return self.model.classes

    @property
    def row_for_row(self) -> bool:
        """False if the model was seen not to give one output row for each input row."""
        verdict = self._pool.version.independence.verdict
        return verdict.row_for_row or verdict.declared

    @property
    def loose_shapes(self) -> bool:
        return self.model.traits.loose_shapes

    @property
    def traits(self) -> Traits:
        return self.model.traits

    def has_batch_axis(self, output: str, rank: int) -> bool:
        """Whether axis 0 of an output counts rows. The only axis of a coupled model's output does not."""
        (spec,) = [spec for spec in self.signature.outputs if spec.name == output]
        independence = self._pool.version.independence
        return independence.independent or (spec.has_rows and rank > independence.coupled)

    def submit(
        self, inputs: Tensors, outputs: Iterable[str] | None, done: Done, timeout: float | None, config: str
    ) -> Request | None:
        """Check the inputs and queue them. `done` is called once, on any thread, maybe before this returns.

        None means that a swap has retired this version. Then, or if this raises, `done` is not called.
        """
        return self._dispatcher.offer_to(
            self._pool, inputs, outputs, done, timeout, inline_budget=_INLINE_BUDGET, config=config
        )

    def run_row(self, inputs: Tensors) -> Tensors | None:
        """Every output for a lone short row, computed on this thread. None if it must be submitted."""
        return self._pool.run_row(inputs, False)

    def submit_joined(
        self, inputs: Tensors, outputs: Iterable[str] | None, done: Done, timeout: float | None
    ) -> Request | None:
        """Queue several callers' rows as one request. If that gives None or fails, submit each alone."""
        return self._dispatcher.offer_joined(self._pool, inputs, outputs, done, timeout)


class ServingEngine:
    """Owns the models that it is given, and closes each when it has been replaced."""

    def __init__(self, name: str, version: str, model: Model, config: ModelConfig) -> None:
        self._name, self._version = name, version
        self._dispatcher = Dispatcher(Owned(model), config, SERVING)
        #: Starts the submitted requests. Calling it once after many lets them form one batch.
        self.dispatch = self._dispatcher.dispatch
        #: Counts the rows and the requests of a joined request that was answered.
        self.count_joined = self._dispatcher.counters.accepted
        #: For a proxy, whose remote model may be replaced.
        self.follow, self.on_invalid_input = self._dispatcher.follow, self._dispatcher.on_invalid_input
        self._new_handle()

    def current(self) -> VersionHandle:
        pool, (known, handle) = self._dispatcher.pool, self._current
        if pool is known and handle.cheap_rows is pool.version.cheap_rows:
            return handle
        return self._new_handle()

    def swap(self, model: Model) -> None:
        self._dispatcher.swap(Owned(model))
        self._new_handle()  # the old one would keep its model in memory

    def close(self, timeout: float | None) -> None:
        self._dispatcher.close(timeout)

    @property
    def ready(self) -> bool:
        """False while every worker process is hanging or being replaced."""
        return self._dispatcher.ready

    @property
    def waiting_rows(self) -> int:
        pool = self._dispatcher.pool
        return pool.waiting_rows + (pool.raw.waiting_rows if pool.raw else 0)

    def stats(self) -> Stats:
        return self._dispatcher.stats()

    def batches_by_size(self) -> dict[int, tuple[int, float]]:
        """The number of batches and their total seconds, by size rounded up to a power of two."""
        return self._dispatcher.counters.batches_by_size()

    def _new_handle(self) -> VersionHandle:
        pool = self._dispatcher.pool
        self._current = pool, (handle := self._handle_of(pool))
        return handle

    def _handle_of(self, pool: Pool) -> VersionHandle:
        v = pool.version
        raw = msgspec.structs.replace(self._handle_of(pool.raw), is_raw=True) if pool.raw else None
        return VersionHandle(
            self._name, self._version, v.model, v.signature, v.pin, v.cheap_rows, self._dispatcher, pool, raw
        )
