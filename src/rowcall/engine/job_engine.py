"""The engine as the file jobs use it."""

from rowcall.engine.engine import Engine
from rowcall.engine.options import Options, as_cache
from rowcall.models import Model, Verdict
from rowcall.tensors import Tensors


class JobEngine(Engine):
    """A job leaves its inputs alone until they are answered, caches every row, and keeps to one model."""

    _copies = False

    def __init__(
        self, model: object, *, workers: int | None = None, processes: bool = False, cache: object = None
    ) -> None:
        options = Options(
            workers=workers, processes=processes, cache=as_cache(cache), waits_for_disk=True, follows=False
        )
        self._start(model, options)

    @property
    def model(self) -> Model:
        return self._dispatcher.pool.version.model

    def flush(self) -> None:
        """Wait until the cache has written what it was given."""
        self._dispatcher.flush()

    def verdict(self, inputs: Tensors) -> Verdict:
        """Whether rows may go together. A model that is undecided is probed on these, and may stay so."""
        version = self._dispatcher.pool.version
        if version.verdict != "coupled":
            request = version.request(version.signature.check(inputs), (), lambda _: None)
            version.prepare(request, version.replicas[0])
        return version.verdict
