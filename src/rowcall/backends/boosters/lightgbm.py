"""LightGBM's boosters."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import Booster, Categories
from rowcall.errors import ModelError
from rowcall.tensors import Array, Tensors
from rowcall.tensors.column import Column


class LightGBM(Booster):
    library, title, underscores = "lightgbm", "LightGBM", True
    unknown_because = "LightGBM stores lists of categories, but not which column each is for"

    @staticmethod
    def bytes_of(model: Any) -> bytes:
        """It holds the iterations up to the best."""
        return str(getattr(model, "booster_", model).model_to_string()).encode()

    def _read(self, module: Any, given: Categories) -> None:
        text = self.data.decode().replace("\r\n", "\n")
        if "\nend of trees\n" not in text or "\nend of parameters\n" not in text:
            raise ModelError(f"cannot load {self.name}: it is cut short")
        # With the trees' sizes it parses them in parallel, and there any fault aborts the process.
        self.native = module.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
        header = dict(re.findall(r"^(\w+)=(.*)", text.partition("\nTree=")[0], re.MULTILINE))
        self.objective = header.get("objective", "custom").split()[0]
        if self.objective in ("binary", "multiclass", "multiclassova"):
            self.classes = list(range(max(2, int(header["num_class"]))))

        names = self.native.feature_name()
        self.named = names != [f"Column_{n}" for n in range(len(names))]
        names = names if self.named else [f"x{n}" for n in range(len(names))]
        self.features = [Column(name, "number") for name in names]
        if not (lists := self.native.pandas_categorical):
            return
        ranges = header["feature_infos"].split(" ")
        shown = {name.replace(" ", "_") for name in given}
        places: Sequence[int] | None = [place for place, name in enumerate(names) if name in shown]
        if len(places or ()) != len(lists):
            declared = re.search(r"\n\[categorical_feature: ([\d,]*)\]", text)
            places = _places(
                lists, ranges, set(map(int, re.findall(r"\d+", declared[1] if declared else "")))
            )
        if places is None:
            self.features = [
                Column(name, "unknown" if any(_could_be(seen, each) for each in lists) else "number")
                for name, seen in zip(names, ranges, strict=True)
            ]
        for place, categories in zip(places or (), lists, strict=False):
            self.features[place] = Column(names[place], "category", tuple(categories))

    def predict(self, matrix: Array, wanted: Collection[str] | None) -> Tensors:
        values = self.native.predict(matrix, num_threads=1)
        if self.classes is None:
            return {"prediction": values}
        both = np.stack([1 - values, values], axis=1) if values.ndim == 1 else values
        return {"label": both.argmax(axis=1), "probabilities": both}


def _could_be(seen: str, categories: Sequence[Any]) -> bool:
    """Whether a column's values in training ("[0:2]", "-1:0:2:1" or "none") can be their codes."""
    codes = [] if seen == "none" else map(float, seen.removeprefix("-1:").strip("[]").split(":"))
    return all(code.is_integer() and 0 <= code < len(categories) for code in codes)


def _places(lists: list[list[Any]], ranges: list[str], declared: set[int]) -> tuple[int, ...] | None:
    """The column of each list of categories, or None if that is in doubt.

    The lists are in the order of their columns. Usually those are the ones `declared` categorical, but
    an ordered category is not declared, and a column of integers may be. So this takes the one
    assignment that fits the values of training and uses the most declared columns.
    """
    declared |= {place for place, seen in enumerate(ranges) if seen != "none" and not seen.startswith("[")}
    # For the first n lists: the best score so far, and its places unless several have that score.
    best: dict[int, tuple[int, tuple[int, ...] | None]] = {0: (0, ())}
    for place, seen in enumerate(ranges):
        for n, (score, places) in list(best.items()):
            if n < len(lists) and _could_be(seen, lists[n]):
                score, rival = score + (place in declared), best.get(n + 1, (-1, None))[0]
                if score >= rival:
                    best[n + 1] = score, None if score == rival or places is None else (*places, place)
    return best.get(len(lists), (0, None))[1]
