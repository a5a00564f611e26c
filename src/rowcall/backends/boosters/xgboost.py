"""XGBoost's boosters."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from rowcall.backends.boosters import ubjson
from rowcall.backends.boosters.booster import Booster, Categories, CategoryCheck
from rowcall.backends.boosters.tree_checks import check_xgboost
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.models.booster_files import OLD_XGBOOST
from rowcall.tensors import Array, Tensors
from rowcall.tensors.column import Column


class XGBoost(Booster):
    library, title = "xgboost", "XGBoost"
    unknown_because = (
        "XGBoost stores categories only since 3.1, from a data frame, and damages non-ASCII ones before 3.4"
    )

    @staticmethod
    def bytes_of(model: Any) -> bytes:
        return bytes((model.get_booster() if hasattr(model, "get_booster") else model).save_raw("ubj"))

    def _read(self, module: Any, given: Categories) -> None:
        if OLD_XGBOOST.match(self.data):
            raise ModelError(
                f"{self.name} is in XGBoost's old binary format: load it with an XGBoost before 3.1, and "
                "save it again as a .ubj or .json file"
            )
        document = ubjson.loads(self.data) if self.data[:2] == b"{L" else json.loads(self.data)
        check_xgboost(document["learner"])
        self._stores_utf8 = list(document["version"]) >= [3, 4]
        self.native = native = module.Booster({"nthread": 1}, model_file=bytearray(self.data))
        native.set_param({"nthread": 1})
        learner = json.loads(native.save_config())["learner"]
        self.objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
        # A linear booster has no iterations to choose from, and predicts only from a DMatrix.
        linear = learner["gradient_booster"]["name"] == "gblinear"
        self._dmatrix, self.thread_safe = module.DMatrix if linear else None, not linear
        if (best := native.attr("best_iteration")) is not None and not linear:
            self.iterations = int(best) + 1
        saved = json.loads(native.attr("scikit_learn") or "{}")  # before 2.0, all of a wrapper's settings
        if (missing := saved.get("missing")) is not None and not np.isnan(missing):
            raise ModelError(
                f"{self.name} was trained with missing={missing}, which XGBoost no longer reads: load it "
                "into its wrapper, set that parameter there, and give rowcall the wrapper or a pickle of it"
            )
        wrapper = saved.get("_estimator_type", "classifier")
        self._classifies = wrapper == "classifier" and self.objective.startswith(("binary:", "multi:"))
        if self._classifies and int(sizes.get("num_target", 1)) == 1:
            self.classes = list(range(max(2, int(sizes["num_class"]))))

        count, self.named = native.num_features(), bool(native.feature_names)
        names = map(str, native.feature_names or [f"x{n}" for n in range(count)])
        kinds = native.feature_types or [None] * count
        stored = native.get_categories(export_to_arrow=True) if "c" in kinds else None
        columns = [None] * count if not stored or stored.empty() else [c for _, c in stored.to_arrow()]
        outer = document["learner"]["gradient_booster"]
        trees = outer.get("gbtree", outer)["model"].get("trees", ())
        quantities = _split_as_quantities(trees)
        self._damaged: dict[str, list[bytes]] = {}  # what is stored of the categories that it cannot tell
        self.features = [
            self._category(name, column, given)
            if kind == "c"
            else Column(name, "number", is_quantity=n in quantities)
            for n, (name, kind, column) in enumerate(zip(names, kinds, columns, strict=True))
        ]
        if given and stored and stored.empty():
            self._doubt_short_lists(trees)

    def _doubt_short_lists(self, trees: Any) -> None:
        """An example may have only the categories of its own rows. The trees' codes can show that."""
        for tree in trees:
            splits = (tree.get(f"categories_{key}", ()) for key in ("nodes", "segments", "sizes"))
            for node, start, size in zip(*splits, strict=True):
                feature = self.features[place := tree["split_indices"][node]]
                highest = max(tree["categories"][start : start + size], default=-1)
                if feature.kind == "category" and highest >= len(feature.categories):
                    self.features[place] = Column(feature.name, "unknown")

    def _category(self, name: str, stored: Any, given: Categories) -> Column:
        if stored is None and not self.named:
            return Column(name, "number")  # it was trained on an array of codes
        if stored is not None and "string" not in str(stored.type):
            values = stored.to_numpy()
            return Column(name, "category", tuple(values.tolist()), values.dtype.name)
        # For pandas, XGBoost before 3.4 cuts the categories' UTF-8 at offsets that count characters.
        raw = [] if stored is None else stored.view("binary").to_pylist()
        if raw and all(map(bytes.isascii, raw)):
            return Column(name, "category", tuple(map(bytes.decode, raw)))
        if not (own := given.get(name)):
            self._damaged[name] = raw
            with suppress(UnicodeDecodeError):  # an older model that was saved again
                if raw and self._stores_utf8:
                    return Column(name, "category", tuple(map(bytes.decode, raw)))
            return Column(name, "unknown")
        _check_categories(raw, name, own)
        return Column(name, "category", tuple(own))

    def category_check(self, name: str) -> CategoryCheck:
        return partial(_check_categories, self._damaged.get(name, []))

    def predict(self, matrix: Array, wanted: Collection[str] | None) -> Tensors:
        margin = self._classifies and self.objective == "multi:softmax"  # its own output is only the class
        if self._dmatrix:
            rows = self._dmatrix(matrix, nthread=1)
            values = self.native.predict(rows, output_margin=margin, validate_features=False)
        else:
            values = self.native.inplace_predict(
                matrix,
                iteration_range=(0, self.iterations or 0),
                predict_type="margin" if margin else "value",
                validate_features=False,
            )
        if not self._classifies:
            return {"prediction": values}
        if self.objective == "binary:logitraw":
            return {"scores": values}
        if self.objective.startswith("multi:"):
            labels = values.argmax(axis=1)
            if margin:
                values = np.exp(values - values.max(axis=1, keepdims=True))
                values /= values.sum(axis=1, keepdims=True)
            return {"label": labels, "probabilities": values}
        labels = (values > 0.5).astype(np.int64)
        if self.objective == "binary:hinge":
            return {"label": labels}
        both = np.stack([1 - values, values], axis=1) if values.ndim == 1 else values
        return {"label": labels, "probabilities": both}


def _check_categories(stored: list[bytes], name: str, given: Sequence[Any]) -> None:
    """The stored pieces have the categories' lengths, and join to the start of their text."""
    texts = list(map(str, given))
    lengths = [len(text) for text in texts], [len(text.encode()) for text in texts]
    if stored and not (
        list(map(len, stored)) in lengths and "".join(texts).encode().startswith(b"".join(stored))
    ):
        raise InvalidInput(
            f"the categories of {name!r} in ", Option("example"), " are not those of training, in their order"
        )


def _split_as_quantities(trees: Any) -> set[int]:
    """Between booleans it splits at up to 1, and beside missing values at up to a little over 2."""
    places = set[int]()
    for tree in trees:
        is_split = np.asarray(tree["left_children"]) != -1
        is_far = np.abs(np.asarray(tree["split_conditions"], float)) > 3
        places.update(np.asarray(tree["split_indices"])[is_split & is_far].tolist())
    return places
