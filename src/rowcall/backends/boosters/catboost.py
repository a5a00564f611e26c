"""CatBoost's models."""

import json
import tempfile
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import Booster, Categories
from rowcall.backends.boosters.cbm import check_catboost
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
_TRIED_AT_ONCE, _MOST_REMEMBERED = 256, 100_000  # categories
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
        check_catboost(self.data)
        self.native = native = module.CatBoost().load_model(blob=self.data)
        if native.get_embedding_feature_indices():
            raise ModelError(f"{self.name} has embedding features: call it from a function, and load that")
        params = json.loads(native.get_metadata().get("params", "{}"))
        self.objective = params.get("loss_function", {}).get("type", "custom")
        # A symmetric tree tests all of its conditions for every row, so few rows show what it knows.
        is_symmetric = params.get("tree_learner_options", {}).get("grow_policy") == "SymmetricTree"
        self._rows_for_spelling = 2 if is_symmetric else 16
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
        self._well_spelt: dict[int, set[Any]] = {place: {"", None} for place in self._categories}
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
        seen = self._knows(place, ["0", "1", *BOOLEAN_DIGITS], self._trial)
        return bool(seen[:2].any() and not seen[2:].any())

    def _knows(self, place: int, values: list[str], trial: Array) -> Array:
        """Whether each of these categories sends a trial row to another leaf than an unseen one does."""
        values = ["never seen", *values]
        matrix = np.tile(trial, (len(values), 1))
        matrix[:, place] = np.array(values, object).repeat(len(trial))
        leaves = self.native.calc_leaf_indexes(self.pool(matrix), thread_count=1).reshape(len(values), -1)
        return np.asarray((leaves[1:] != leaves[0]).any(axis=1))

    def speller(self, place: int) -> Speller | None:
        return partial(self._misspelt, place) if place in self._categories else None

    def _misspelt(self, place: int, values: list[Any]) -> tuple[str, str] | None:
        """It stores only hashes, so the usual spellings of each new value are tried. It hashes 7 as "7"."""
        if (checked := self._well_spelt[place]).issuperset(values):
            return None
        new = [text for text in dict.fromkeys(values) if text not in checked]
        for start in range(0, len(new), _TRIED_AT_ONCE):
            some = new[start : start + _TRIED_AT_ONCE]
            if pairs := [(text, other) for text in some for other in _other_spellings(text)]:
                tried = list(dict.fromkeys(chain.from_iterable(pairs)))
                known = set(
                    compress(tried, self._knows(place, tried, self._trial[: self._rows_for_spelling]))
                )
                if wrong := [(text, other) for text, other in pairs if other in known and text not in known]:
                    return wrong[0]
            if len(checked) < _MOST_REMEMBERED:
                checked.update(text for text in some if len(text) < 100)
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
        # A file from `sum_models`, or with the user's own loss, names no objective.
        if self.objective.startswith("MultiClass") or probabilities.shape[1] > 2:
            ranked = np.sort(probabilities, axis=1)
            best, lead = probabilities.argmax(axis=1), ranked[:, -1] - ranked[:, -2]
        else:
            lead = probabilities[:, 1] - self._threshold
            best = (lead > 0).astype(np.intp)
        return best, np.flatnonzero(~(np.abs(lead) > _CLEAR))


def _other_spellings(text: str) -> list[str]:
    plain = plainly_spelt(text)
    forms = plain, plain.lower(), plain.upper(), plain.title(), plain.capitalize()
    return [form for form in dict.fromkeys(forms) if form != text]


def _pandas_categorical(values: Categorical) -> Any:
    """pandas wants each category once."""
    import pandas as pd

    values = values.compacted() if len(values.dictionary) > len(values) else values
    strings, codes = values.dictionary.tolist(), values.codes
    places = {text: place for place, text in enumerate(dict.fromkeys(strings))}
    if len(places) < len(strings):
        codes = np.array([places[text] for text in strings], np.int32).take(codes)
    return pd.Categorical.from_codes(codes, pd.Index(list(places), dtype=object), validate=False)
