"""What a server does with a model's outputs, as a job does: it picks the class, and refuses a NaN score.

This comes after the cache, so stored rows and the model's fingerprint do not depend on a threshold.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rowcall.engine.request import Done, Request
from rowcall.errors import InvalidInput, Option
from rowcall.models.config import AnswerOptions, declarations
from rowcall.models.model import ClassNumbers, Model, fingerprint_of
from rowcall.tensors import Signature, Tensors, listed
from rowcall.tensors.explanations import Explanations
from rowcall.tensors.top_k import gives_label

if TYPE_CHECKING:  # the metrics are slow to import
    from rowcall.metrics.task.threshold import Threshold


class AnswerRule:
    """For one method that gives a label. `signature` is the one that its callers see."""

    def __init__(self, signature: Signature, threshold: "Threshold | None") -> None:
        self._threshold, self.signature = threshold, signature
        self._scores = [spec.name for spec in signature.outputs if spec.dtype.kind == "f"]
        if threshold:
            outputs = {spec.name: spec for spec in (*signature.outputs, *threshold.outputs)}
            self.signature = Signature(signature.inputs, outputs.values())

    def apply(self, outputs: Tensors) -> Tensors:
        """It needs every output of the model."""
        for name in self._scores:
            if np.count_nonzero(is_nan := np.isnan(outputs[name])):
                row = np.argwhere(np.atleast_1d(is_nan))[0, 0]
                raise InvalidInput(f"record {row}: expected scores to rank in {name!r}, got NaN")
        return self._threshold.apply(outputs) if self._threshold else outputs

    def explanations(self, own: Explanations) -> Explanations:
        """A threshold names the classes, and says which is positive."""
        if (threshold := self._threshold) is None:
            return own
        return Explanations(self.signature, threshold.classes.tolist(), own.scale, threshold.positive)

    def before(self, done: Done, asked: Iterable[str] | None) -> Done:
        """A callback that applies the rule, keeps the outputs that were `asked` for, and calls `done`."""
        names = None if asked is None else self.signature.select(asked)

        def finish(request: Request) -> None:
            if request.error is None:
                try:
                    outputs = self.apply(request.result)
                    request.result = {name: outputs[name] for name in names} if names else outputs
                except Exception as error:
                    request.error = error
            done(request)

        return finish


def answer_rules(model: Model, options: AnswerOptions) -> Mapping[str, AnswerRule]:
    """By method. The threshold is for the natural one, and for those that give all of its outputs."""
    natural, threshold, rules = next(iter(model.methods.values())), None, {}
    if options.threshold is not None or (options.classes and isinstance(natural.classes, ClassNumbers)):
        from rowcall.metrics.options import Options
        from rowcall.metrics.task.threshold import Threshold

        threshold = Threshold(natural.signature.outputs, natural.classes, Options(**_of_threshold(options)))
    elif _of_threshold(options) != _of_threshold(AnswerOptions()):
        raise InvalidInput("the keys positive, scores, output and classes go with ", Option("threshold"))
    for name, method in model.methods.items():
        signature = method.signature
        own = threshold if {*natural.signature.outputs} <= {*signature.outputs} else None
        if own or gives_label(signature.outputs, method.classes):
            rules[name] = AnswerRule(signature, own)
            signature = rules[name].signature
        if taken := [spec.name for spec in signature.outputs if spec.name in (options.keep or ())]:
            raise InvalidInput(Option("keep"), f": the model has an output named {listed(taken)}")
    return rules


def pin_of(pin: str | None, options: AnswerOptions) -> str | None:
    """What remote callers know the model by, and may key their caches with."""
    changes_labels = options.threshold is not None or options.classes
    return fingerprint_of(b"", pin, _of_threshold(options)) if pin and changes_labels else pin


def _of_threshold(options: AnswerOptions) -> dict[str, Any]:
    return {name: getattr(options, name) for name in declarations(AnswerOptions) if name != "keep"}
