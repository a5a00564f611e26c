"""CatBoost's models."""

import json
import re
import tempfile
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import Booster, Categories
from rowcall.backends.unseen import Speller, plainly_spelt
from rowcall.errors import ModelError
from rowcall.tensors import Array, Tensors, row_count
from rowcall.tensors.categorical import Categorical, labels_of
from rowcall.tensors.column import BOOLEAN_DIGITS, Column, booleans_as_digits, shows_quantity

_CLASSIFIERS = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll")
_SEVERAL_LABELS = ("MultiLogloss", "MultiCrossEntropy")
# What CatBoostRegressor predicts, where that is not the raw value.
_PREDICTIONS = {"Poisson": "Exponent", "Tweedie": "Exponent", "RMSEWithUncertainty": "RMSEWithUncertainty"}
_WORTH_A_FRAME = 768  # rows
# Between line breaks, a value that may have a plainer spelling. Most batches have none.
_ODD_SPELLING = re.compile(r"\n(?:[\s+]|-?0\d|-?\d+\.0*\n)| \n")
_TRIED_AT_ONCE, _MOST_REMEMBERED = 64, 100_000  # categories
_CLEAR = 1e-6  # a probability that is ahead by this much is not ahead by rounding


class CatBoost(Booster):
    """Training drops the iterations after the best. Categories are stored only as hashes."""

    library, title = "catboost", "CatBoost"

    @staticmethod
    def bytes_of(model: Any) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            model.save_model(str(path := Path(folder, "model.cbm")))
            return path.read_bytes()

    def _read(self, module: Any, given: Categories) -> None:
        if _stated_size(self.data) > len(self.data):  # CatBoost would load it with a damaged last table
            raise ModelError(f"cannot load {self.name}: it is cut short")
        self.native = native = module.CatBoost().load_model(blob=self.data)
        if native.get_embedding_feature_indices():
            raise ModelError(f"{self.name} has embedding features: call it from a function, and load that")
        loss = json.loads(native.get_metadata().get("params", "{}")).get("loss_function", {})
        self.objective = loss.get("type", "custom")
        classes = np.asarray(native.classes_ if native.classes_ is not None else []).tolist()
        if self.objective not in _SEVERAL_LABELS and (classes or self.objective in _CLASSIFIERS):
            self.classes = classes or [0, 1]
        names = list(map(str, native.feature_names_))
        self.named = names != [str(n) for n in range(len(names))]
        self._pool, self._texts = module.Pool, native.get_text_feature_indices()
        self._categories = native.get_cat_feature_indices()
        strings, borders = {*self._categories, *self._texts}, native.get_borders()
        self.features = [
            Column(
                name if self.named else f"x{name}",
                "text" if place in strings else "number",
                is_quantity=shows_quantity(borders.get(place, ())),
            )
            for place, name in enumerate(names)
        ]
        self._trial = rows = self._trial_rows()
        self._well_spelt: set[tuple[int, str]] = set()
        for place in self._categories:
            self.features[place] = replace(
                self.features[place],
                is_category=True,
                booleans_as_digits=self._knows_only_digits(place),
            )
        self._labels: Array | None = None
        if self.classes is not None:
            self._learn_labels(rows)

    def _learn_labels(self, rows: Array) -> None:
        """The class of each column of probabilities, if that gives the labels that CatBoost does."""
        self._threshold = float(self.native.get_metadata().get("binclass_probability_threshold", 0.5))
        own = self.predict(rows, None)
        labels = np.array(self.classes, own["label"].dtype)
        if own["probabilities"].shape[1:] == labels.shape:
            self._labels = labels
            if not np.array_equal(self.predict(rows, None)["label"], own["label"]):
                self._labels = None

    def _trial_rows(self) -> Array:
        """Numbers on both sides of the borders, since a tree may test a category in one branch only."""
        random, borders = np.random.default_rng(0), self.native.get_borders()
        rows = np.empty((64, len(self.features)), object)
        for place, feature in enumerate(self.features):
            values = ["0", "1"] if feature.kind == "text" else [*borders.get(place, ()), 1e30]
            rows[:, place] = random.choice(values, len(rows)).tolist()
        return rows

    def _knows_only_digits(self, place: int) -> bool:
        """CatBoost hashes True as "1", and a CSV file spells it "True". Answers show which it knows."""
        seen = self._knows(place, ["0", "1", *BOOLEAN_DIGITS])
        return bool(seen[:2].any() and not seen[2:].any())

    def _knows(self, place: int, values: list[str]) -> Array:
        """Whether each of these categories changes an answer for the trial rows."""
        values = ["never seen", *values]
        matrix = np.tile(self._trial, (len(values), 1))
        matrix[:, place] = np.array(values, object).repeat(len(self._trial))
        raw = self.native.predict(self.pool(matrix), thread_count=1).reshape(len(values), -1)
        return np.asarray((raw[1:] != raw[0]).any(axis=1))

    def speller(self, place: int) -> Speller | None:
        return partial(self._misspelt, place) if place in self._categories else None

    def _misspelt(self, place: int, values: list[Any]) -> tuple[str, str] | None:
        """CatBoost hashes the integer 7 as "7", so "7.0" or "007" in a file would be another category."""
        texts = dict.fromkeys(filter(None, values))
        if not _ODD_SPELLING.search("\n" + "\n".join(texts) + "\n"):
            return None
        new = (text for text in texts if (place, text) not in self._well_spelt)
        pairs = [(text, plain) for text in new if (plain := plainly_spelt(text)) != text]
        for start in range(0, len(pairs), _TRIED_AT_ONCE):
            some = pairs[start : start + _TRIED_AT_ONCE]
            known = self._knows(place, [text for pair in some for text in pair])
            if (wrong := known[1::2] & ~known[::2]).any():
                return some[int(wrong.argmax())]
            if len(self._well_spelt) < _MOST_REMEMBERED:
                self._well_spelt.update((place, text) for text, _ in some if len(text) < 100)
        return None

    def pool(self, matrix: Array) -> Any:
        if type(matrix) is np.ndarray and matrix.dtype == float and len(matrix) > 1:
            with np.errstate(over="ignore"):  # CatBoost rounds the same way, and reads this form in place
                matrix = np.asfortranarray(matrix, np.float32)
        texts = self._texts or None
        return self._pool(matrix, cat_features=self._categories, text_features=texts, thread_count=1)

    def own_table(self, inputs: Tensors) -> Any:
        """A data frame. Of a categorical column there, CatBoost hashes each distinct string once."""
        if not (self._categories or self._texts) or row_count(inputs) < _WORTH_A_FRAME:
            return None
        import pandas as pd  # CatBoost depends on it

        columns = {}
        for label, feature in zip(self.native.feature_names_, self.features, strict=True):
            values: Any = inputs[feature.name]
            values = booleans_as_digits(values) if feature.booleans_as_digits else values
            if feature.kind == "number":
                columns[label] = values
            elif type(values) is Categorical and feature.is_category:
                columns[label] = _pandas_categorical(values)
            else:
                columns[label] = pd.Series(np.asarray(values), dtype=object)
        return pd.DataFrame(columns, copy=False)

    def predict(self, matrix: Array, wanted: Collection[str] | None) -> Tensors:
        rows, outputs = self.pool(matrix), {}

        def run(kind: str, some: Any = rows) -> Array:
            return np.asarray(self.native.predict(some, prediction_type=kind, thread_count=1))

        if self.classes is None and self.objective not in _SEVERAL_LABELS:
            return {"prediction": run(_PREDICTIONS.get(self.objective, "RawFormulaVal"))}
        if wanted is None or "probabilities" in wanted or self._labels is not None:
            outputs["probabilities"] = run("Probability")
        if wanted is not None and "label" not in wanted:
            return outputs
        if self._labels is not None:
            best, close = self._best(outputs["probabilities"])
            if len(close):
                own = run("Class", self.pool(getattr(matrix, "iloc", matrix)[close])).ravel().tolist()
                best[close] = list(map(self._labels.tolist().index, own))
            return {"label": labels_of(best, self._labels), **outputs}
        labels = run("Class")
        if self.classes is not None:
            labels = np.array(labels.ravel().tolist(), object if isinstance(self.classes[0], str) else None)
        return {"label": labels, **outputs}

    def _best(self, probabilities: Array) -> tuple[Array, Array]:
        """The column of each row's label, and the rows in which rounding or a rule for ties may decide it."""
        if self.objective.startswith("MultiClass"):
            ranked = np.sort(probabilities, axis=1)
            best, lead = probabilities.argmax(axis=1), ranked[:, -1] - ranked[:, -2]
        else:
            lead = probabilities[:, 1] - self._threshold
            best = (lead > 0).astype(np.intp)
        return best, np.flatnonzero(~(np.abs(lead) > _CLEAR))


def _pandas_categorical(values: Categorical) -> Any:
    """pandas wants each category once."""
    import pandas as pd

    values = values.compacted() if len(values.dictionary) > len(values) else values
    strings, codes = values.dictionary.tolist(), values.codes
    places = {text: place for place, text in enumerate(dict.fromkeys(strings))}
    if len(places) < len(strings):
        codes = np.array([places[text] for text in strings], np.int32).take(codes)
    return pd.Categorical.from_codes(codes, pd.Index(list(places), dtype=object), validate=False)


def _stated_size(data: bytes) -> int:
    """After the magic come the trees, then any tables of category statistics. Each follows its length."""

    def number(at: int) -> int:
        return int.from_bytes(data[at : at + 4], "little")

    end = 8 + number(4)
    if data.find(b"static_provider_v1", 0, end) >= 0:
        tables, end = number(end), end + 4
        while tables and end <= len(data):
            tables, end = tables - 1, end + 4 + number(end)
    return end
