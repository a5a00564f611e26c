"""A row of scores as its k best classes, under the names that `predict` writes to files."""

from collections.abc import Sequence

import numpy as np

from rowcall.errors import InvalidInput, ModelError
from rowcall.tensors import Signature, Tensors, TensorSpec
from rowcall.wire.codec import ModelInfo
from rowcall.wire.oip.classification import best_columns


def score_outputs(outputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The outputs that may hold one score for each class."""
    floats = [spec for spec in outputs if spec.dtype.kind == "f"]
    return [spec for spec in floats if spec.shape is None or sum(n != 1 for n in spec.shape[1:]) == 1]


def scores_of(signature: Signature) -> TensorSpec:
    if len(found := score_outputs(signature.outputs)) != 1:
        outputs = "; ".join(map(str, signature.outputs))
        raise InvalidInput(f"top_k: expected one output with a score for each class, got {outputs}")
    return found[0]


def top_names(outputs: Sequence[TensorSpec], scores: TensorSpec) -> tuple[str, str]:
    """A model's own outputs keep their names."""
    prefix, taken = "top", {spec.name for spec in outputs} - {scores.name}
    while taken & {f"{prefix}_class", f"{prefix}_score"}:
        prefix = f"predicted_{prefix}"
    return f"{prefix}_class", f"{prefix}_score"


def with_top_k(outputs: Tensors, model: ModelInfo, k: int) -> Tensors:
    others, spec = dict(outputs), scores_of(model.signature)
    scores = others.pop(name := spec.name)
    if not len(scores):
        return others
    scores = scores.reshape(len(scores), -1)
    if (unranked := np.isnan(scores).any(axis=1)).any():
        raise InvalidInput(f"record {unranked.argmax()}: expected scores to rank in {name!r}, got NaN")
    classes = best = best_columns(name, scores, k)
    if model.classes is not None:
        if len(model.classes) != scores.shape[1]:
            raise ModelError(f"output {name!r}: expected {len(model.classes)} scores, got {scores.shape[1]}")
        classes = np.asarray(np.frompyfunc(list(model.classes).__getitem__, 1, 1)(best))
    top_class, top_score = top_names(model.signature.outputs, spec)
    return others | {top_class: classes, top_score: np.take_along_axis(scores, best, 1)}
