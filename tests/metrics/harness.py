"""Feeds arrays to an evaluation as a job would."""

import numpy as np

from rowcall.metrics import Evaluation, Options
from rowcall.tensors import TensorSpec, take_rows


def specs_of(outputs):
    return [
        TensorSpec(name, str if array.dtype.hasobject else array.dtype, (None, *array.shape[1:]))
        for name, array in outputs.items()
    ]


def named(outputs):
    return outputs if isinstance(outputs, dict) else {"y": np.asarray(outputs)}


def evaluate(
    outputs,
    labels,
    metrics=None,
    *,
    model_classes=None,
    batch=97,
    page=False,
    groups=None,
    weights=None,
    queries=None,
    **options,
):
    outputs, labels = named(outputs), np.asanyarray(labels)
    roles = {"groups": groups, "weights": weights, "queries": queries}
    roles = {name: np.asarray(values) for name, values in roles.items() if values is not None}
    options |= {"weight": None if weights is None else "w", "query": None if queries is None else "q"}
    evaluation = Evaluation(specs_of(outputs), model_classes, Options(metrics=metrics, **options), page=page)
    for start in range(0, len(labels), batch):
        rows = slice(start, start + batch)
        evaluation.update(take_rows(outputs, rows), labels[rows], **take_rows(roles, rows))
    return evaluation.report()


def text(*values):
    return np.array(values, dtype=object)
