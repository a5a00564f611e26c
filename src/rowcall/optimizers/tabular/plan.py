"""A tabular model as plain values, which can be pickled. A reader for each library makes one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from rowcall.kernels.columns import Call
from rowcall.kernels.trees import Trees
from rowcall.optimizers.tabular.signals import Unsupported
from rowcall.tensors import Array, Tensors, TensorSpec
from rowcall.tensors.column import Column

Link = Callable[[Array], Array]
Operation = tuple[int | Call, Any]  # an instruction's code in `kernels.columns`, and its operand
Done = dict[tuple[Any, ...], Any]  # what the library's steps have made of one batch so far

MAX_FLOAT = 3e38  # the libraries refuse what float32 cannot hold
MAX_INTEGER = 2**24  # some turn integers into float32, and some into float64
MAX_CELLS = 1 << 22  # in an array that a batch needs


@dataclass(frozen=True)
class Ensemble:
    """Trees that are added to `base`, in their order and in its type."""

    trees: Trees
    base: Array


@dataclass(frozen=True)
class Layers:
    """A linear model, or a network with `activation` between its layers."""

    weights: Sequence[Array]
    biases: Sequence[Array]
    activation: Link | None = None
    is_float32: bool = False  # in its library. The kernel computes in float64


@dataclass(frozen=True)
class Predictor:
    """A model's last step, from `width` features to its outputs."""

    scorer: Ensemble | Layers
    width: int
    links: Sequence[Link] = ()  # applied to the raw scores in turn
    output: str = "prediction"  # or "probabilities" or "scores", which come with a "label"
    scale: str = "prediction"  # of the raw scores, once any division by the number of trees is done
    has_several_labels: bool = False  # each probability gives a label of its own, 0 or 1
    takes_missing: bool = False
    exact_ties: bool = False  # its probabilities have the library's bits, and the library takes their argmax
    sparse_gaps: bool = False  # what a sparse matrix leaves out is missing, and not 0
    zero_gaps: Mapping[int, float] = field(default_factory=dict)  # by feature: a value this small is missing

    def features_read(self) -> Sequence[int]:
        return self.scorer.trees.features() if isinstance(self.scorer, Ensemble) else range(self.width)


@dataclass(frozen=True)
class Number:
    """A feature that is the input column `source`, after some arithmetic."""

    source: int
    operations: tuple[Operation, ...]


@dataclass(frozen=True)
class OneHot:
    """Features with two values. Each is `on` for a few of a lookup's keys, and `off` for all others."""

    features: Array
    on: Array
    off: Array
    keys: Sequence[Array]  # for each feature, the numbers of the keys for which it is on

    def sums(self, weights: Array, key_count: int) -> Array:
        """For each key, the sum of these features times their `weights`, which has a row for each feature."""
        owners = np.repeat(np.arange(len(self.keys)), list(map(len, self.keys)))
        sums = np.tile(self.off @ weights, (key_count, 1))
        np.add.at(sums, np.concatenate(self.keys), (self.on - self.off)[owners, None] * weights[owners])
        return sums


@dataclass(frozen=True)
class Lookup:
    """The features that depend only on which of `keys` the input column `source` holds."""

    source: int
    keys: Sequence[Any]  # with None or NaN, if a gap has features
    takes_unseen: bool  # the last key stands for any other value
    tables: Mapping[int, Array]  # by feature: its value for each key
    one_hot: OneHot


@dataclass(frozen=True)
class Features:
    """How the predictor's features are made from the model's inputs."""

    inputs: Sequence[TensorSpec]
    numbers: Mapping[int, Number]  # by feature. Those below 0 are dropped, after a step that may refuse them
    lookups: Sequence[Lookup]
    means: Array  # by feature: its value at the mean that a scaler holds, or else 0
    #: Runs the steps that are not converted, and makes `inputs` from the model's own.
    library: Callable[[Tensors, Done], Tensors] | None = None


@dataclass(frozen=True)
class LibraryFeatures:
    """The library makes all of the predictor's features, as a table of numbers or a sparse matrix."""

    library: Callable[[Tensors, Done], Any]


@dataclass(frozen=True)
class Select:
    """The columns that a branch takes, as a step. None is all of them."""

    columns: Any

    def transform(self, table: Any) -> Any:
        from sklearn.utils import _safe_indexing

        return table if self.columns is None else _safe_indexing(table, self.columns, axis=1)


@dataclass(frozen=True)
class Steps:
    """Steps as their library runs them."""

    first: Callable[[Tensors], Any]  # from the inputs to what the first step takes
    steps: Sequence[Any]
    example: Tensors
    #: The features of a booster after these steps, if it encodes a data frame's categories itself.
    booster_features: Sequence[Column] = ()

    def transform(self, inputs: Tensors, done: Done | None = None) -> Any:
        """The members of an ensemble share `done`, so that a step before all of them runs once."""
        done, key = {} if done is None else done, tuple[Any, ...]()
        if key not in done:
            done[key] = self.first(inputs)
        for step in self.steps:
            # Each member has its own `Select` for a shared branch, but the same list of columns.
            before, key = key, (*key, id(step.columns if isinstance(step, Select) else step))
            if key not in done:
                done[key] = step.transform(done[before])
        return done[key]

    def matrix(self, inputs: Tensors) -> Any:
        """The features as an array or a sparse matrix, with a booster's category as its code."""
        table = self.transform(inputs)
        for place, feature in enumerate(self.booster_features):
            if feature.kind == "category":
                codes = {category: code for code, category in enumerate(feature.categories)}
                table.isetitem(place, [codes.get(value, np.nan) for value in table.iloc[:, place].tolist()])
        return table.tocsr() if sparse.issparse(table) else np.asarray(table, float)


@dataclass(frozen=True)
class Plan:
    features: Features | LibraryFeatures
    predictor: Predictor
    steps: Steps  # all those before the predictor
    rows: Tensors  # inputs on which a fault would show
    library_step: str | None = None  # the last step that runs in its library
    #: The library's values for a matrix of features, where `rows` cannot be made to lie on thresholds.
    last_step: Link | None = None

    @property
    def output(self) -> str:
        return self.predictor.output

    def leaves(self) -> list["Plan"]:
        return [self]

    def library_steps(self) -> list[str]:
        return [self.library_step] if self.library_step else []

    def beneath(self) -> list["Plan"]:
        """The plans whose raw scores have the model's as their mean."""
        return [self]


@dataclass(frozen=True)
class Combined:
    """An estimator around others. `head` makes its values from theirs."""

    name: str
    parts: Sequence["Plan | Combined"]
    head: Callable[..., Array]
    output: str
    then: "Plan | Combined | None" = None  # it takes the head's values as its input "X", and gives the values
    takes_labels: bool = False  # the head gets each part's classes, as their places
    is_steep: bool = False  # a part's rounding may show in the values
    threshold: tuple[int, float] | None = None  # the class at this place is chosen from this score on
    scale: str | None = None  # set if its parts' mean raw score explains it. `{}` stands for their scale
    library_step: str | None = None  # a user's function that the head calls

    def leaves(self) -> list[Plan]:
        """The plans that read the model's inputs."""
        return [leaf for part in self.parts for leaf in part.leaves()]

    def library_steps(self) -> list[str]:
        names = [name for part in (*self.parts, self.then) if part for name in part.library_steps()]
        return [name for name in dict.fromkeys([*names, self.library_step]) if name]

    def beneath(self) -> list[Plan]:
        if self.scale is None:
            raise Unsupported(f"{self.name} mixes the scores of several models")
        return [
            replace(plan, predictor=replace(plan.predictor, scale=self.scale.format(plan.predictor.scale)))
            for part in self.parts
            for plan in part.beneath()
        ]


def columns_in(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The input that holds each column: its own, or a matrix."""
    widths = (math.prod(length or 1 for length in (spec.shape or ())[1:]) for spec in specs)
    return [spec for spec, width in zip(specs, widths, strict=True) for _ in range(width)]


def dtypes_of(table: Any) -> list[Any]:
    """A data frame has a type for each column, and any other table has one."""
    return list(table.dtypes) if hasattr(table, "iloc") else [table.dtype]
