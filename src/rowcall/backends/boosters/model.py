"""A booster's own file or object as a model. scikit-learn wrappers are run by `backends/sklearn`."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from rowcall import host
from rowcall.backends.boosters.booster import Booster, categories_of, cause_of
from rowcall.backends.boosters.libraries import LIBRARIES, booster_of
from rowcall.backends.fingerprint_texts import features_text, signature_text
from rowcall.backends.kinds import TabularModel
from rowcall.backends.unseen import ANY_SPELLING, UnseenCategories
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.models.booster_files import library_of
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, fingerprint_of, set_verdict, try_example
from rowcall.models.model_files import ModelFiles
from rowcall.models.traits import Traits
from rowcall.models.verdict import Verdict
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, listed, row_count, take_rows
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.column import Column, booleans_as_digits
from rowcall.tensors.spec import specs_of

_MOST_WORKERS = 8  # each needs the GIL between runs
_FEW_ROWS = 64  # up to here, a dict finds numbers sooner than NumPy does


def default_workers() -> int:
    return min(host.usable_cpus(), _MOST_WORKERS)


def load(source: Any, config: ModelConfig, pickled_in: ModelFiles | None = None) -> Model:
    categories, files = categories_of(config.example), pickled_in
    if isinstance(source, Path):
        if (library := library_of(source)) is None:
            raise ModelError(f"{source} changed while it was loaded")
        files = ModelFiles(source)
        booster = LIBRARIES[library](files.read(source.name), str(source), categories)
    else:
        booster = booster_of(source, categories, str(files.path) if files else None)
    model = BoosterModel(booster, config.outputs, config.check_spelling)
    model.traits = replace(model.traits, files=files.paths() if files else ())
    return try_example(model, config.example)


class BoosterModel(TabularModel):
    """It predicts from `matrix(inputs)`, which spares the library a data frame."""

    def __init__(
        self, booster: Booster, outputs: list[str] | None = None, check_spelling: bool = True
    ) -> None:
        self.booster, self.classes, self.thread_safe = booster, booster.classes, booster.thread_safe
        features = booster.features
        if unknown := [f.name for f in features if f.kind == "unknown" or f.name in booster.maybe_codes]:
            raise InvalidInput(
                f"{booster.name} does not tell the categories of {listed(unknown)}: "
                f"{booster.unknown_because}. Load it with ",
                Option("example"),
                ", a pandas frame whose category columns have the categories of training, in their order",
            )
        self._packed = not booster.named and all(feature.kind == "number" for feature in features)
        inputs = [_spec(feature, booster) for feature in features]
        if self._packed:
            column = replace(inputs[0].column, is_quantity=all(feature.is_quantity for feature in features))
            inputs = [TensorSpec("X", float, (None, len(features))).with_column(column)]
        categories = [spec for spec in inputs if spec.column.kind == "category"]
        self._codes = {spec.name: _Codes(spec) for spec in categories}
        self._dtype = object if any(feature.kind == "text" for feature in features) else float
        self.unseen = UnseenCategories(
            booster.name,
            {spec.name: spec.column.categories for spec in categories},
            {f.name: speller for place, f in enumerate(features) if (speller := booster.speller(place))},
            check_spelling=check_spelling,
        )

        row = {"X": np.ones((1, len(features)))} if self._packed else dict(map(_sample, features, inputs))
        sample = self._predict(row, None, ModelError)
        specs = specs_of(sample)
        self._wanted = Signature(inputs, specs.values()).select(outputs)
        self.signature = Signature(inputs, [specs[name] for name in self._wanted])
        self._empty = take_rows(sample, slice(0))
        facts = booster.library, booster.version, features_text(features), signature_text(self.signature)
        self.fingerprint = fingerprint_of(
            hashlib.sha256(booster.data).digest(), *facts, *[ANY_SPELLING] * (not check_spelling)
        )
        set_verdict(
            self, Verdict("independent", f"{booster.title} predicts each row alone", by_construction=True)
        )
        self.concurrency = default_workers() if self.thread_safe else 1
        self.traits = Traits(
            is_regressor=any(spec.name == "prediction" for spec in self.signature.outputs),
            predictable_time=self._dtype is float,  # text may be long
            trusted_io=True,
            takes_categorical=True,
            example=row,
            platform=booster.library,
            size_bytes=len(booster.data),
            counters=self.unseen.counters,
            check_hits=self.unseen.count,
        )

    def run(self, inputs: Tensors) -> Tensors:
        outputs = self._predict(inputs, self._wanted, InvalidInput) if row_count(inputs) else self._empty
        self.count_unseen(inputs)
        return {name: outputs[name] for name in self._wanted}

    def matrix(self, inputs: Tensors) -> Array:
        """A column for each feature, with a category as its code. One that it never saw is missing: NaN."""
        if self._packed:  # LightGBM warns of a view
            return np.require(inputs["X"], requirements=["C", "O"])
        matrix = np.empty((row_count(inputs), len(self.booster.features)), self._dtype)
        for place, feature in enumerate(self.booster.features):
            column, codes = inputs[feature.name], self._codes.get(feature.name)
            column = booleans_as_digits(column) if feature.booleans_as_digits else column
            matrix[:, place] = column if codes is None else codes.of(column)
        return matrix

    def __repr__(self) -> str:
        return f"<{self.booster.title} model {self.booster.name}>"

    def _predict(self, inputs: Tensors, wanted: Any, fault: Callable[[str], Exception]) -> Tensors:
        try:
            table = self.booster.own_table(inputs)
            return self.booster.predict(self.matrix(inputs) if table is None else table, wanted)
        except MemoryError:
            raise
        except Exception as error:
            raise fault(f"{self.booster.title} refused the input: {cause_of(error)}") from error


class _Codes:
    """The place of each value among a column's categories, as a float. It is NaN for any other value."""

    def __init__(self, spec: TensorSpec) -> None:
        categories = spec.column.categories
        self._find = {value: float(code) for code, value in enumerate(categories)}.get
        self._searches = bool(categories) and not spec.is_string
        if self._searches:
            self._sorted, self._codes = np.unique(spec.check(list(categories)), return_index=True)

    def of(self, values: Any) -> Any:
        if type(values) is Categorical and len(values.dictionary) < len(values):
            return np.take(self.of(values.dictionary), values.codes)
        if self._searches and len(values) > _FEW_ROWS:
            places = self._sorted[:-1].searchsorted(values)
            return np.where(self._sorted.take(places) == values, self._codes.take(places), np.nan)
        return list(map(self._find, values.tolist(), repeat(np.nan)))


def _spec(feature: Column, booster: Booster) -> TensorSpec:
    strings = feature.known_strings
    if strings and len(strings) < len(feature.categories):
        raise ModelError(f"{booster.name}: the categories of {feature.name!r} mix strings and numbers")
    huge = any(isinstance(value, int) and abs(value) >= 2**53 for value in feature.categories)
    dtype = str if strings or feature.kind == "text" else np.int64 if huge else float
    column = replace(
        feature,
        by_name=booster.named,
        takes_missing=feature.kind != "text" and not huge,
        is_category=feature.is_category or bool(strings),
        takes_integers=feature.kind == "text",
        underscores=booster.underscores,
    )
    return TensorSpec(feature.name, dtype, (None,)).with_column(column)


def _sample(feature: Column, spec: TensorSpec) -> tuple[str, Array]:
    return spec.name, spec.check(list(feature.categories[:1]) or ["a" if spec.is_string else 1.0])
