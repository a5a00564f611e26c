"""What a fitted estimator tells of each column that it was trained on.

An estimator keeps the names of its columns but not their types. Those show in what first consumes each one.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer
from sklearn.utils._set_output import _get_output_config

from rowcall.backends.boosters.booster import Booster, CategoryCheck
from rowcall.backends.boosters.libraries import booster_of, kind_of
from rowcall.backends.sklearn.files import is_library_code
from rowcall.backends.unseen import Speller
from rowcall.tensors.casting import is_missing
from rowcall.tensors.column import Column, Kind, shows_quantity


@dataclass(frozen=True)
class Inferred(Column):
    """A column, with what the steps of an estimator show of it on the way to its type."""

    values: tuple[Any, ...] = ()  # some that it takes; all of them, for an encoder's column
    known: frozenset[Any] | None = None  # all of its categories: any other value was never seen
    refuses_unseen: bool = False
    typical: float | None = field(default=None, compare=False)  # a number like those of training
    speller: Speller | None = field(default=None, compare=False)  # if its categories cannot be listed
    imputer_marker: Any = field(default=np.nan, compare=False)  # from Python 3.13 on, no NaN is equal
    is_float32: bool = False  # and its numbers are matched against those of training
    is_computed_on: bool = False  # by a step, whose result then depends on the type
    is_integer: bool = False
    reaches_user_code: bool = False  # unconverted, and that code may tell 2 from 2.0
    feeds_vectorizer: bool = False  # by way of that code, so its strings are texts, and "" is one
    example_decides: bool = False  # a booster takes it in several types
    is_dropped: bool = False  # it is an input only because a signature names it
    needs_categories: bool = field(default=False, compare=False)  # only a categorical example fits it
    category_check: CategoryCheck | None = field(default=None, compare=False)
    dtype: Any = None  # its tensor's, once that is chosen

    @property
    def is_text(self) -> bool:
        return self.kind in ("category", "text", "time")

    def fields(self, *names: str) -> dict[str, Any]:
        """For `replace`, to carry them over to another column."""
        return {name: getattr(self, name) for name in names}

    def settled(self) -> "Inferred":
        """With the fields that can be set only once all of its uses are known."""
        kind = "text" if self.kind == "category" and self.feeds_vectorizer else self.kind
        return replace(
            self,
            kind=kind,
            categories=self.values * (kind == "category"),
            is_category=self.is_category or kind == "category",
            missing_values=self.missing_values or (self.imputer_marker,),
        )


UNUSED, UNKNOWN, NUMBER = Inferred(kind="unused"), Inferred(kind="unknown"), Inferred(kind="number")
EXPOSED = Inferred(kind="unknown", reaches_user_code=True, is_computed_on=True)
# Attributes of transformers. `StandardScaler` keeps its own in float64, whatever it was trained on.
_IN_THE_TYPE_OF_TRAINING = ("scale_", "center_", "lambdas_", "components_")
_TRUE_OF_ANY_USE = (
    *("is_float32", "is_computed_on", "is_integer", "is_quantity"),
    *("refuses_unseen", "reaches_user_code", "unseen_is_missing", "category_check"),
)


def steps_of(estimator: Any) -> list[Any]:
    """What a row passes through. Subclasses stay whole, since they may pass rows on in another way."""
    name = type(estimator).__name__ if is_library_code(estimator) else ""
    if name.endswith("SearchCV") and hasattr(estimator, "best_estimator_"):
        return steps_of(estimator.best_estimator_)
    if name == "FrozenEstimator":
        return steps_of(estimator.estimator)
    steps = _steps_that_run(estimator) if name == "Pipeline" else []
    return [inner for step in steps for inner in steps_of(step)] or [estimator]


def _steps_that_run(pipeline: Any) -> list[Any]:
    """imbalanced-learn's pipeline leaves out its samplers here."""
    return [step for _, _, step in pipeline._iter()]


def columns_of(estimator: Any, count: int, after: Sequence[Inferred] | None = None) -> list[Inferred]:
    """Its `count` columns. `after` are those of the step that takes its output, where that is known."""
    passed_on = list(after[:count]) if after and len(after) >= count else [_any_of(after)] * count
    feeds_vectorizer = all(column.kind == "text" or column.feeds_vectorizer for column in after or [UNKNOWN])
    exposed = replace(EXPOSED, feeds_vectorizer=feeds_vectorizer)
    if estimator is None or isinstance(estimator, str):
        return [UNUSED] * count if estimator == "drop" else passed_on
    if isinstance(estimator, Pipeline):
        return _through(_steps_that_run(estimator), count, after)
    if (steps := steps_of(estimator))[0] is not estimator:
        return _through(steps, count, after)
    if kind_of(estimator) and len(features := (booster := booster_of(estimator)).features) == count:
        return [replace(_of_feature(f, booster), speller=booster.speller(n)) for n, f in enumerate(features)]
    if not is_library_code(estimator):
        # Another library's predictor can have been given only numbers in an array, but anything in a frame.
        plain = hasattr(estimator, "n_features_in_") and not hasattr(estimator, "feature_names_in_")
        return [exposed if hasattr(estimator, "transform") else NUMBER if plain else UNKNOWN] * count
    if isinstance(estimator, ColumnTransformer):
        return _by_branch(estimator, count, after)
    if isinstance(estimator, FunctionTransformer):
        if estimator.validate or isinstance(estimator.func, np.ufunc):
            return [replace(NUMBER, is_computed_on=True)] * count
        return passed_on if estimator.func is None else [exposed] * count
    if isinstance(estimator, CountVectorizer | HashingVectorizer):
        words = [word for word, _ in zip(getattr(estimator, "vocabulary_", ()), range(32), strict=False)]
        return [Inferred(kind="text", values=tuple(" ".join(words[start::8]) for start in range(8)))] * count
    if isinstance(estimator, SimpleImputer):
        return _imputed(estimator, passed_on)
    if isinstance(estimator, MissingIndicator):
        return [UNKNOWN] * count
    if "categories_" in vars(estimator):
        columns = map(of_values, estimator.categories_)
        refuses = getattr(estimator, "handle_unknown", None) == "error"
        return [
            c if c == UNKNOWN else replace(c, known=frozenset(c.values), refuses_unseen=refuses)
            for c in columns
        ]
    if isinstance(estimator, KBinsDiscretizer):
        return [
            replace(NUMBER, is_float32=_were_float32(edges.tolist()), is_quantity=shows_quantity(edges))
            for edges in estimator.bin_edges_
        ]
    if isinstance(estimator, SelectorMixin) and after:
        return _selected(estimator, count, after)
    if isinstance(estimator, FeatureUnion):
        return _side_by_side(estimator, count, after)
    if vars(estimator).get("_preprocessor") is not None:  # histogram boosting, with categories
        uses = columns_of(estimator._preprocessor, count)
        return [NUMBER if c.kind == "unknown" and not c.needs_categories else c for c in uses]
    if members := _members(estimator, count):
        return _merged(count, ((places, columns_of(member, len(places))) for member, places in members))
    # A transformer gives float32 only where it got float32.
    narrow = all(column.is_float32 for column in after or [NUMBER])
    if computes := hasattr(estimator, "transform"):
        fitted = (vars(estimator).get(name) for name in _IN_THE_TYPE_OF_TRAINING)
        narrow |= any(getattr(values, "dtype", "") == "float32" for values in fitted)
    learned = (vars(estimator).get(name) for name in ("mean_", "center_", "data_max_", "max_abs_"))
    typical = next((values for values in learned if np.shape(values) == (count,)), None)
    split = _split_as_quantities(estimator)
    return [
        replace(
            NUMBER,
            is_float32=narrow,
            is_computed_on=computes,
            typical=x,
            is_quantity=n in split or shows_quantity([x]),
        )
        for n, x in enumerate([None] * count if typical is None else typical)
    ]


def _split_as_quantities(estimator: Any) -> set[int]:
    """The columns that its own trees or bins divide where no booleans lie."""
    own = vars(estimator)
    bins = getattr(own.get("_bin_mapper"), "bin_thresholds_", ())
    places = {place for place, edges in enumerate(bins) if shows_quantity(edges)}
    for each in own["estimators_"].flat if isinstance(own.get("estimators_"), np.ndarray) else [estimator]:
        if (tree := getattr(each, "tree_", None)) is not None and hasattr(tree, "threshold"):
            places.update(tree.feature[(abs(tree.threshold - 0.5) > 0.5) & (tree.threshold < 1e30)].tolist())
    return places


def of_values(values: Any) -> Inferred:
    """The column that holds the values of this array."""
    items = values.tolist()
    present = tuple(item for item in items if not is_missing(item))
    gaps = _distinct(filter(is_missing, items))
    kinds: list[tuple[Kind, Any]] = [("category", str), ("boolean", bool | np.bool_)]
    kinds.append(("number", int | float | np.number))
    for kind, types in kinds:
        if present and values.dtype.kind not in "mM" and all(isinstance(item, types) for item in present):
            return Inferred(
                kind=kind,
                values=present,
                as_objects=values.dtype.hasobject,
                missing_values=gaps,
                is_float32=_were_float32(present),
                is_integer=values.dtype.kind in "iu",
                is_quantity=shows_quantity(present),
            )
    return replace(UNKNOWN, needs_categories=any(isinstance(item, pd.Interval) for item in present))


def trained_on(estimator: Any) -> tuple[list[str] | None, int | None]:
    """The names of its columns, and their number, if it tells."""
    first = steps_of(estimator)[0]
    if (kind := kind_of(first)) and kind.library == "catboost":  # once unpickled, it counts no columns
        names = list(first.feature_names_)
        return (None if names == list(map(str, range(len(names)))) else names), len(names)
    trained = getattr(first, "feature_names_in_", None)
    count = getattr(first, "n_features_in_", None)
    if trained is None or count == 0:  # an estimator around CatBoost repeats what that says of itself
        for inner_names, inner_count in map(trained_on, _inner(first)):
            if inner_count and (count == 0 or (inner_names and count == inner_count)):
                return inner_names, inner_count
    return None if trained is None else list(map(str, trained)), count


def _of_feature(feature: Column, booster: Booster) -> Inferred:
    if feature.kind == "category":
        categories = pd.Index(feature.categories, dtype=feature.category_dtype)
        if (column := of_values(np.asarray(categories))) == UNKNOWN:
            return column
        coded = pd.CategoricalDtype(categories)
        return replace(column, known=frozenset(column.values), pandas_dtype=coded, unseen_is_missing=True)
    if feature.kind == "text":
        return Inferred(
            kind="text",
            values=("a", "b"),
            example_decides=True,
            is_category=feature.is_category,
            booleans_as_digits=feature.booleans_as_digits,
        )
    if feature.kind == "number":
        return replace(NUMBER, example_decides=booster.named, is_quantity=feature.is_quantity)
    needs = booster.library == "xgboost"  # LightGBM refuses plain values
    return replace(UNKNOWN, needs_categories=needs, category_check=booster.category_check(feature.name))


def _were_float32(values: Iterable[Any]) -> bool:
    """Widened, float32's 0.1 is 0.10000000149011612. Of float64's long numbers one in 2**29 is like that."""
    fractions = [value for value in values if isinstance(value, float) and abs(value) < 2**23]
    long = [value for value in fractions if float(f"{value:.12g}") != value]
    return any(float(np.float32(value)) == value for value in long)


def _distinct(gaps: Iterable[Any]) -> tuple[Any, ...]:
    return tuple({str(gap): gap for gap in gaps}.values())


def _any_of(after: Sequence[Inferred] | None) -> Inferred:
    """A column that becomes one of these, but it is not known which."""
    return EXPOSED if any(column.reaches_user_code for column in after or ()) else UNKNOWN


def _as_number(later: Inferred) -> Inferred:
    """The column of a step that takes only numbers, and passes them on as they are."""
    kept = ["is_float32", "is_computed_on", "reaches_user_code", "refuses_unseen", "typical", "is_quantity"]
    if later.kind == "number":
        kept += ["values", "known"]
    return replace(NUMBER, **later.fields(*kept))


def _through(steps: list[Any], count: int, after: Sequence[Inferred] | None) -> list[Inferred]:
    if not steps:
        return columns_of(None, count, after)
    if rest := steps[1:]:
        after = _through(rest, trained_on(rest[0])[1] or 1, after)
    return columns_of(steps[0], count, after)


def _by_branch(transformer: Any, count: int, after: Sequence[Inferred] | None) -> list[Inferred]:
    branches = []
    for name, branch, _ in transformer.transformers_:
        if places := transformer._transformer_to_input_indices[name]:
            own = None if after is None else after[transformer.output_indices_[name]] or [_any_of(after)]
            branches.append((places, columns_of(branch, len(places), own)))
    return _merged(count, branches)


def _side_by_side(union: Any, count: int, after: Sequence[Inferred] | None) -> list[Inferred]:
    members, start = [member for _, member, _ in union._iter()], 0
    try:
        widths = [len(member.get_feature_names_out()) for member in members]
    except (AttributeError, ValueError):  # it is not known where a member's features go
        widths = [0] * len(members)
    uses = []
    for member, width in zip(members, widths, strict=True):
        own = after and (after[start : (start := start + width)] or [_any_of(after)])
        uses.append((range(count), columns_of(member, count, own)))
    return _merged(count, uses)


def _selected(selector: Any, count: int, after: Sequence[Inferred]) -> list[Inferred]:
    """With pandas output, a selector passes its columns on as they are, categories included."""
    kept = dict(zip(selector.get_support(indices=True), after, strict=False))
    columns = [kept.get(place, _any_of(after)) for place in range(count)]
    if _get_output_config("transform", selector)["dense"] == "default":
        return list(map(_as_number, columns))
    members = [(places, columns_of(member, count)) for member, places in _members(selector, count)]
    merged = _merged(count, [(range(count), columns), *members])
    return [
        _as_number(c) if c.kind in ("unknown", "unused") and not c.needs_categories else c for c in merged
    ]


def _imputed(imputer: Any, after: list[Inferred]) -> list[Inferred]:
    fills = imputer.statistics_
    # It drops a column that had no value in training, which shifts the later ones.
    if not imputer.keep_empty_features and any(map(is_missing, fills)):
        after = [_any_of(after)] * len(fills)
    elif imputer.strategy != "constant" and fills.dtype.kind == "f":
        after = [
            replace(c, typical=fill, is_quantity=c.is_quantity or shows_quantity([fill]))
            for c, fill in zip(after, fills, strict=True)
        ]
    elif shows_quantity(fills):  # later steps saw this constant, perhaps among booleans
        after = [replace(column, is_quantity=False) for column in after]
    marker, trained = imputer.missing_values, imputer._fit_dtype
    if not is_missing(marker):
        after = [c if c.known is None else replace(c, known=c.known | {marker}) for c in after]
    if trained.kind != "O":
        # It passes integers on only if it was trained on them: in any other case nobody sees their type.
        whole = trained.kind in "iu"
        marked = trained == np.float32 and not is_missing(marker) and marker % 1 != 0
        return [
            replace(
                _as_number(c),
                is_integer=whole,
                reaches_user_code=c.reaches_user_code and whole,
                is_float32=c.is_float32 or marked or (trained == np.float32 and c.is_computed_on),
            )
            for c in after
        ]
    gap = marker if is_missing(marker) or marker == "" else np.nan
    columns = []
    for place, later in enumerate(after):
        if imputer.strategy != "constant" and later.kind in ("unknown", "unused"):
            uses = later.fields("reaches_user_code", "feeds_vectorizer")
            later = replace(of_values(fills[place : place + 1]), **uses)
        # It leaves alone the gaps that are not its marker, None for one, and the next step learns them.
        if later.missing_values and imputer.strategy == "constant" and fills[place] in later.values:
            later = replace(later, missing_values=_distinct([gap, *later.missing_values]))
        columns.append(
            replace(UNKNOWN if later.kind == "unused" else later, as_objects=True, imputer_marker=gap)
        )
    return columns


def _members(estimator: Any, count: int) -> list[tuple[Any, Sequence[int]]]:
    """The fitted estimators that it hands its columns to, each with the places of those columns."""
    own = vars(estimator)
    if "estimators_features_" in own:
        subsets = zip(own["estimators_"], own["estimators_features_"], strict=True)
        return [*subsets, (MissingIndicator(), range(count))]  # it wants the columns that none drew, too
    return [(m, range(count)) for m in _inner(estimator) if trained_on(m)[1] in (None, count)]


def _inner(estimator: Any) -> Iterable[Any]:
    """The fitted estimators within it."""
    own = getattr(estimator, "__dict__", {})
    members: Iterable[Any]
    if isinstance(estimator, FeatureUnion):
        members = [member for _, member in estimator.transformer_list]
    elif "calibrated_classifiers_" in own:
        members = [calibrated.estimator for calibrated in own["calibrated_classifiers_"]]
    elif isinstance(own.get("estimators_"), list | tuple):
        members = own["estimators_"]
    elif type(estimator).__name__ == "FixedThresholdClassifier":  # it may be put around a fitted one
        members = [own.get("estimator_", own["estimator"])]
    else:
        names = ("best_estimator_", "regressor_", "estimator_")
        members = [own[name] for name in names if own.get(name) is not None]
    return members


def _merged(count: int, uses: Iterable[tuple[Sequence[int], list[Inferred]]]) -> list[Inferred]:
    """A column with several uses takes the most specific type among them."""
    order = ["unused", "unknown", "number", "boolean", "text", "category"]
    columns = [UNUSED] * count
    for places, used in uses:
        for place, new in zip(places, used, strict=True):
            old = columns[place]
            best = max(old, new, key=lambda column: (order.index(column.kind), len(column.values)))
            if old.kind == new.kind == "category":
                best = replace(best, values=tuple(dict.fromkeys(old.values + new.values)))
            columns[place] = replace(
                best,
                missing_values=_distinct(old.missing_values + new.missing_values),
                **{flag: getattr(old, flag) or getattr(new, flag) for flag in _TRUE_OF_ANY_USE},
                known=(old.known or frozenset()) | (new.known or frozenset()) or None,
                pandas_dtype=old.pandas_dtype if new.pandas_dtype is None else new.pandas_dtype,
                example_decides=best.example_decides
                and all(c.example_decides or c.kind in ("unused", "unknown") for c in (old, new)),
            )
    return columns
