"""LightGBM's boosters."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import Booster, Categories
from rowcall.backends.boosters.tree_checks import check_lightgbm, lightgbm_blocks, require
from rowcall.errors import ModelError
from rowcall.models.model import ClassNumbers
from rowcall.tensors import Array, Tensors
from rowcall.tensors.column import Column, shows_quantity

# Python ends a file with its categories. Old files, and those saved again from them, have no parameters.
_END = re.compile(r"\nend of parameters\n|\npandas_categorical:(null|\[.*\])\s*\Z")
_PARAMETER = re.compile(r"(\[[^:]+: .*\])?")  # another line there ends the process


class LightGBM(Booster):
    library, title, underscores = "lightgbm", "LightGBM", True
    unknown_because = "LightGBM stores lists of categories, but not which column each is for"

    @staticmethod
    def bytes_of(model: Any) -> bytes:
        """It holds the iterations up to the best."""
        return str(getattr(model, "booster_", model).model_to_string()).encode()

    def _read(self, module: Any, given: Categories) -> None:
        text = self.data.decode().replace("\r\n", "\n")
        if not _END.search(text):
            old = ", or is from an old LightGBM: load it with lightgbm.Booster, and save it again"
            raise ModelError(f"cannot load {self.name}: it is cut short" + old * ("\nversion=v2\n" in text))
        require("\0" not in text and "\r" not in text, "its text")  # LightGBM would end it, or a line, there
        header, *trees = lightgbm_blocks(text)
        check_lightgbm(header, trees)
        parameters = text.partition("\nparameters:\n")[2].partition("\nend of parameters\n")[0]
        require(all(map(_PARAMETER.fullmatch, parameters.split("\n"))), "the list of its parameters")
        # With the trees' sizes it parses them in parallel, and there any fault aborts the process.
        self.native = module.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
        self.objective = header.get("objective", "custom").split()[0]
        if self.objective in ("binary", "multiclass", "multiclassova"):
            self.classes = ClassNumbers(range(max(2, int(header["num_class"]))))

        names = self.native.feature_name()
        self.named = names != [f"Column_{n}" for n in range(len(names))]
        names = names if self.named else [f"x{n}" for n in range(len(names))]
        ranges, lists = header["feature_infos"].split(" "), self.native.pandas_categorical
        self.features = [
            Column(
                name,
                "number",
                is_quantity=seen[:1] == "[" and shows_quantity(map(float, seen[1:-1].split(":"))),
            )
            for name, seen in zip(names, ranges, strict=True)
        ]
        given = {name.replace(" ", "_"): categories for name, categories in given.items()}
        if lists is None and self.named:
            self._take_categories_from(given, ranges)
        if not lists:
            return
        places: Sequence[int] | None = [place for place, name in enumerate(names) if given.get(name)]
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

    def _take_categories_from(self, given: Categories, ranges: list[str]) -> None:
        """A binary Dataset keeps a frame's codes and loses its categories, so only an example can tell."""
        self.unknown_because = (
            "LightGBM stores none after training from a file or an array "
            "(if training had plain integers there, give those in the example)"
        )
        for place, (feature, seen) in enumerate(zip(self.features, ranges, strict=True)):
            if (categories := given.get(feature.name)) and _could_be(seen, categories):
                self.features[place] = Column(feature.name, "category", tuple(categories))
            elif categories or (categories is None and _is_categorical(seen)):
                self.maybe_codes = [*self.maybe_codes, feature.name]

    def predict(self, matrix: Array, wanted: Collection[str] | None) -> Tensors:
        values = self.native.predict(matrix, num_threads=1)
        if self.classes is None:
            return {"prediction": values}
        both = np.stack([1 - values, values], axis=1) if values.ndim == 1 else values
        return {"label": both.argmax(axis=1), "probabilities": both}


def _values(seen: str) -> list[float]:
    """A column's values in training: "[0:2]" is a range, "-1:0:2:1" are categories, and "none" is unused."""
    return [] if seen == "none" else list(map(float, seen.removeprefix("-1:").strip("[]").split(":")))


def _is_categorical(seen: str) -> bool:
    return seen != "none" and not seen.startswith("[")


def _span(seen: str) -> float:
    return max(values) - min(values) if (values := _values(seen)) else 0


def _could_be(seen: str, categories: Sequence[Any]) -> bool:
    """Whether a column's values in training can be their codes."""
    return all(code.is_integer() and 0 <= code < len(categories) for code in _values(seen))


def _places(lists: list[list[Any]], ranges: list[str], declared: set[int]) -> tuple[int, ...] | None:
    """The column of each list of categories, or None if that is in doubt.

    The lists are in the order of their columns. Usually those are the ones `declared` categorical, but
    an ordered category is not declared, and a column of integers may be. So this takes the one
    assignment that fits the values of training and uses the most declared columns.
    """
    declared |= {place for place, seen in enumerate(ranges) if _is_categorical(seen)}
    # For the first n lists: the best score so far, and its places unless several have that score.
    best: dict[int, tuple[int, tuple[int, ...] | None]] = {0: (0, ())}
    for place, seen in enumerate(ranges):
        for n, (score, places) in list(best.items()):
            if n < len(lists) and _could_be(seen, lists[n]):
                score, rival = score + (place in declared), best.get(n + 1, (-1, None))[0]
                if score >= rival:
                    best[n + 1] = score, None if score == rival or places is None else (*places, place)
    if (places := best.get(len(lists), (0, None))[1]) is None:
        return None
    # Strings in the wrong column are refused when rows come. Numbers would pass, so they need more proof:
    # no other column in reach may fill the list's codes as well as the chosen one does.
    bounds = (-1, *places, len(ranges))
    for categories, before, place, after in zip(lists, bounds, places, bounds[2:], strict=False):
        if categories != list(range(len(categories))) and not any(isinstance(c, str) for c in categories):
            rivals = [ranges[n] for n in range(before + 1, after) if n != place and ranges[n] != "none"]
            if any(_could_be(seen, categories) and _span(seen) >= _span(ranges[place]) for seen in rivals):
                return None
    return places
