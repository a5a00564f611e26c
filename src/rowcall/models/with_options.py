"""A model with `load`'s options applied, so that the user's own object is not changed."""

from collections.abc import Mapping, Sequence

from rowcall.models.model import Model, fingerprint_of, set_verdict, verdict_of
from rowcall.models.verdict import declared
from rowcall.models.wrapper import Composite, Wrapper
from rowcall.tensors import Signature, Tensors
from rowcall.tensors.methods import DEFAULT


class WithOptions(Wrapper, Composite):
    """`outputs` is for the default method if that has them, and otherwise for the first method that has."""

    def __init__(
        self, model: Model, outputs: Sequence[str] | None = None, independence: str = "auto"
    ) -> None:
        super().__init__(model, outputs, independence)
        methods = model.methods
        chosen = next((name for name in (DEFAULT, *methods) if _has_outputs(methods[name], outputs)), DEFAULT)
        self._others = {
            name: WithOptions(method, outputs if name == chosen else None, independence)
            for name, method in methods.items()
            if name != DEFAULT
        }
        outputs = outputs if chosen == DEFAULT else None
        specs = {spec.name: spec for spec in model.signature.outputs}
        self._names = model.signature.select(outputs)
        self.signature = Signature(model.signature.inputs, [specs[name] for name in self._names])
        if model.fingerprint is not None and outputs:
            self.fingerprint = fingerprint_of(b"", model.fingerprint, outputs)
        if independence != "auto":
            set_verdict(self, declared(independence, self.signature, random=verdict_of(model).random))

    @property
    def methods(self) -> Mapping[str, Model]:
        return {**super().methods, **self._others}

    def run(self, inputs: Tensors, **config: str) -> Tensors:
        outputs = self.wrapped.run(inputs, **config)
        return {name: outputs[name] for name in self._names}


def _has_outputs(model: Model, names: Sequence[str] | None) -> bool:
    return set(names or ()) <= {spec.name for spec in model.signature.outputs}
