"""The engine as the file jobs use it."""

from rowcall.engine.api import Engine
from rowcall.engine.options import Options, as_cache
from rowcall.models import Model, Verdict
from rowcall.tensors import Tensors


class JobEngine(Engine):
    """A job leaves its inputs alone until they are answered, and waits for the cache's disk."""

    _copies = False

    def __init__(self, model: object, *, workers: int | None = None, cache: object = None) -> None:
        self._start(model, Options(workers=workers, cache=as_cache(cache), patient=True))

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
