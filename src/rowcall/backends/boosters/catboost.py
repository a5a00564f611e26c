"""CatBoost's models."""

import json
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import BOOLEANS, Booster, Categories, Feature
from rowcall.errors import ModelError
from rowcall.tensors import Array, Tensors

_CLASSIFIERS = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll")
_SEVERAL_LABELS = ("MultiLogloss", "MultiCrossEntropy")
# What CatBoostRegressor predicts, where that is not the raw value.
_PREDICTIONS = {"Poisson": "Exponent", "Tweedie": "Exponent", "RMSEWithUncertainty": "RMSEWithUncertainty"}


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
        strings = {*self._categories, *self._texts}
        self.features = [
            Feature(name if self.named else f"x{name}", "text" if place in strings else "number")
            for place, name in enumerate(names)
        ]
        rows = self._trial_rows()
        for place in self._categories:
            self.features[place] = replace(
                self.features[place], booleans=self._knows_only_digits(place, rows)
            )

    def _trial_rows(self) -> Array:
        """Numbers on both sides of the borders, since a tree may test a category in one branch only."""
        random, borders = np.random.default_rng(0), self.native.get_borders()
        rows = np.empty((64, len(self.features)), object)
        for place, feature in enumerate(self.features):
            values = ["0", "1"] if feature.kind == "text" else [*borders.get(place, ()), 1e30]
            rows[:, place] = random.choice(values, len(rows)).tolist()
        return rows

    def _knows_only_digits(self, place: int, rows: Array) -> bool:
        """CatBoost hashes True as "1", and a CSV file spells it "True". Answers show which it knows."""
        values = ["never seen", "0", "1", *BOOLEANS]
        matrix = np.tile(rows, (len(values), 1))
        matrix[:, place] = np.repeat(values, len(rows)).tolist()
        raw = self.native.predict(self._rows(matrix), thread_count=1).reshape(len(values), -1)
        seen = (raw != raw[0]).any(axis=1)
        return bool(seen[1:3].any() and not seen[3:].any())

    def _rows(self, matrix: Array) -> Any:
        texts = self._texts or None
        return self._pool(matrix, cat_features=self._categories, text_features=texts, thread_count=1)

    def predict(self, matrix: Array, wanted: Collection[str] | None) -> Tensors:
        rows = self._rows(matrix)
        kinds = {"label": "Class", "probabilities": "Probability"}
        if self.classes is None and self.objective not in _SEVERAL_LABELS:
            kinds = {"prediction": _PREDICTIONS.get(self.objective, "RawFormulaVal")}
        outputs = {
            name: np.asarray(self.native.predict(rows, prediction_type=kind, thread_count=1))
            for name, kind in kinds.items()
            if wanted is None or name in wanted
        }
        if self.classes is not None and "label" in outputs:
            labels = outputs["label"].ravel().tolist()
            outputs["label"] = np.array(labels, object if isinstance(self.classes[0], str) else None)
        return outputs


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
