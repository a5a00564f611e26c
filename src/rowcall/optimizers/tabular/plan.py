"""A tabular model as plain values, which can be pickled. A reader for each library makes one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rowcall.kernels.trees import Trees
from rowcall.tensors import Array, Tensors, TensorSpec

Link = Callable[[Array], Array]
Operation = tuple[int, float]  # an instruction's code in `kernels.columns`, and its operand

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
    numbers: Mapping[int, Number]  # by feature
    lookups: Sequence[Lookup]
    library: "Steps | None" = None  # the steps that make `inputs` from the model's own, if any


@dataclass(frozen=True)
class Steps:
    """The steps that make the features, where only their library can run them."""

    first: Callable[[Tensors], Any]  # from the inputs to what the first step takes
    steps: Sequence[Any]
    example: Tensors
    are_known: bool  # they hold only scikit-learn's code, so a row may run again without its neighbours

    def transform(self, inputs: Tensors) -> Any:
        table = self.first(inputs)
        for step in self.steps:
            table = step.transform(table)
        return table


@dataclass(frozen=True)
class Plan:
    features: Features | Steps
    predictor: Predictor
    library_step: str | None = None  # the last step that runs in its library

    def beneath(self) -> list["Plan"]:
        """The plans whose raw scores have the model's as their mean."""
        return [self]


def columns_in(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The input that holds each column: there is one for each, or one matrix for all."""
    shape = specs[0].shape or ()
    return list(specs) * (shape[1] or 1) if len(shape) == 2 else list(specs)
