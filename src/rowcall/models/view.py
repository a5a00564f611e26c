"""Someone else's model with `load`'s options applied, so that their object is not changed."""

import hashlib
import json
from collections.abc import Sequence

from rowcall.models.contract import Model
from rowcall.models.independence import declared, verdict_of
from rowcall.tensors import Signature, Tensors


class View(Model):
    def __init__(self, model: Model, outputs: Sequence[str] | None, independence: str) -> None:
        self.inner = model
        self._options = outputs, independence
        specs = {spec.name: spec for spec in model.signature.outputs}
        self._names = model.signature.select(outputs)
        self.signature = Signature(model.signature.inputs, [specs[name] for name in self._names])
        self.classes, self.concurrency, self.thread_safe = model.classes, model.concurrency, model.thread_safe
        self._pure, self._steady = model._pure, model._steady
        self._platform, self._size = model._platform, model._size
        self._example, self._guessed, self._untried = model._example, model._guessed, model._untried
        self.takes_config, self._moves = model.takes_config, model._moves
        self.fingerprint = model.fingerprint
        if model.fingerprint is not None and outputs is not None:
            self.fingerprint = hashlib.sha256(json.dumps([model.fingerprint, outputs]).encode()).hexdigest()
        self.independence = model.independence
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

    def __repr__(self) -> str:
        return repr(self.inner)

    def close(self) -> None:
        self.inner.close()
