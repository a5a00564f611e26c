"""Someone else's model with `load`'s options applied, so that their object is not changed."""

from collections.abc import Sequence
from pathlib import Path

from rowcall.models.model import Model, fingerprint_of
from rowcall.models.probe.experiment import declared, verdict_of
from rowcall.tensors import Signature, Tensors


class View(Model):
    def __init__(self, model: Model, outputs: Sequence[str] | None, independence: str) -> None:
        self.inner = model
        self._options = outputs, independence
        self._take_facts(model)
        specs = {spec.name: spec for spec in model.signature.outputs}
        self._names = model.signature.select(outputs)
        self.signature = Signature(model.signature.inputs, [specs[name] for name in self._names])
        if model.fingerprint is not None and outputs is not None:
            self.fingerprint = fingerprint_of(b"", model.fingerprint, outputs)
        if independence != "auto":
            self.independence = declared(independence, self.signature, random=verdict_of(model).random)

    def run(self, inputs: Tensors, **config: str) -> Tensors:
        outputs = self.inner.run(inputs, **config)
        return {name: outputs[name] for name in self._names}

    def replicate(self) -> Model:
        copy = self.inner.replicate()
        return self if copy is self.inner else View(copy, *self._options)

    def _confirm(self) -> None:
        self.inner._confirm()

    def _reopened(self) -> Model:
        return View(self.inner._reopened(), *self._options)

    def _users_object(self) -> object:
        return self.inner._users_object()

    def _files(self) -> list[Path]:
        return self.inner._files()

    def __repr__(self) -> str:
        return repr(self.inner)

    def close(self) -> None:
        self.inner.close()
