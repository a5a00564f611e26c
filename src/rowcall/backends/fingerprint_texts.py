"""The texts that the fingerprints of tabular models hash.

Caches, unfinished jobs and rollout decisions store fingerprints, so no character of these may ever change.
That is why they spell out names that the code no longer has.
"""

from collections.abc import Iterable, Mapping, Sequence

from rowcall.tensors import Signature, TensorSpec
from rowcall.tensors.column import Column


def features_text(features: Sequence[Column]) -> str:
    return _list(
        f"Feature(name={f.name!r}, kind={f.kind!r}, categories={f.categories!r}, "
        f"dtype={f.category_dtype!r}, booleans={f.booleans_as_digits!r})"
        for f in features
    )


def signature_text(signature: Signature) -> str:
    inputs, outputs = (_tuple(*map(_spec, side)) for side in (signature.inputs, signature.outputs))
    return f"Signature(inputs={inputs}, outputs={outputs})"


def table_text(
    specs: Sequence[TensorSpec], form: str, names: list[str], columns: Mapping[str, Column]
) -> str:
    """All that decides what an estimator is handed, beyond the estimator itself."""
    ways = [
        (
            "document" if c.kind == "text" else c.kind,
            c.as_objects,
            *c.missing_values,
            c.kind in ("category", "time") and "" not in c.known_strings,
        )
        for c in columns.values()
    ]
    restored = {
        name: list(getattr(c.pandas_dtype, "categories", [c.pandas_dtype]))
        for name, c in columns.items()
        if c.pandas_dtype is not None and not c.unseen_is_missing
    }
    times = [
        f"({name!r}, TimeType(unit={c.time.unit!r}, zone={c.time.zone!r}))"
        for name, c in columns.items()
        if c.time
    ]
    return _tuple(_list(map(_spec, specs)), *map(repr, (form, names, ways, restored)), *times)


def estimator_text(
    version: str, table: str, outputs: Sequence[TensorSpec], boosters: Mapping[str, str]
) -> str:
    """`version` is scikit-learn's, and `boosters` has that of each other library."""
    return _tuple(
        "'sklearn'", repr(version), table, _tuple(*map(_spec, outputs)), *map(repr, boosters.items())
    )


def _spec(spec: TensorSpec) -> str:
    return f"TensorSpec(name={spec.name!r}, dtype={spec.dtype!r}, shape={spec.shape!r})"


def _list(texts: Iterable[str]) -> str:
    return f"[{', '.join(texts)}]"


def _tuple(*texts: str) -> str:
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"
