"""What a model may say about how it runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from rowcall.models.optimization_record import Record
from rowcall.tensors import Tensors

counting = ContextVar("counting", default=True)


@contextmanager
def uncounted() -> Iterator[None]:
    """Around runs that only check a model, on this thread. Their rows stay out of its `counters`."""
    token = counting.set(False)
    try:
        yield
    finally:
        counting.reset(token)


@dataclass(frozen=True, kw_only=True, eq=False)
class Traits:
    """How a model runs. Each default is safe: a model states more to run faster, or to be described."""

    predictable_time: bool = False
    """It computes on this machine's CPU, in a time that the input's shape decides. Short batches may then
    run on the caller's thread or on the server's event loop."""
    trusted_io: bool = False
    """It has no side effects, does not change its inputs, and returns new arrays. Nothing is then copied."""
    takes_categorical: bool = False
    """`run` takes a `Categorical` for any input of strings. Other models get arrays of Python strings.
    To give a job its labels in that form too, make them with `tensors.categorical.labels_of`."""
    on_gpu: bool = False
    """Batches are sized for a GPU."""
    loose_shapes: bool = False
    """Its output shapes were learned from an example, so other shapes are not an error."""
    not_warmed: bool = False
    """It is safe to try, but has not run any row yet. A swap tries it on a real request first."""
    batch_axis_warning: str | None = None
    """A sentence that says why axis 0 of an input may not count rows. A file job then refuses the model."""
    is_regressor: bool = False
    """Its outputs are amounts, so `evaluate` does not suspect that two label values are classes."""
    example: Tensors | None = None
    """Inputs that it can run."""
    platform: str = "python"
    """The name that the server's metadata shows."""
    size_bytes: int | None = None
    files: tuple[Path, ...] = ()
    """The files that it was loaded from. The server watches them."""
    count_tokens: Callable[..., int] | None = None
    """For a text model: the tokens that it reads of a list of texts. A `config` may follow."""
    prompts: Mapping[str, str] | None = None
    """For an embedder: its prompts by name. `run` takes the config `wire.codec.PROMPT`."""
    gives_logits: bool = False
    """For a reranker: `run` takes the config `wire.codec.LOGITS`."""
    mlflow_parameters: tuple[str, ...] = ()
    """For an MLflow model: the parameters that its method "params" takes."""
    mlflow_reply: str = ""
    """How MLflow's server gives its outputs: only the "first", or as "records", "columns" or "lists"."""
    counters: Callable[[], Mapping[str, int]] | None = None
    """Gives what it has counted in this process, by name, such as "unseen_categories"."""
    check_hits: Callable[[Tensors], None] | None = None
    """Gets the inputs that the cache answers, to count them and to refuse those that `run` would."""
    join_rows: Callable[[Sequence[Tensors]], Tensors] | None = None
    """Its own way to join requests into a batch, such as into pinned memory."""
    low_precision: str | None = None
    """The name of the 16-bit form that it runs in, in the place of its own."""
    draft_images: bool = False
    """It is a `fast` form, for which a JPEG may be decoded at a smaller size."""
    form: str | None = None
    """For a tabular model: whether the kernel or its library runs it, and why."""
    scale: str = ""
    """For the method `explain`: the scale of the raw score, such as "log-odds"."""
    optimization: Record | None = None
    """What was measured of its faster forms."""

    @property
    def is_tabular(self) -> bool:
        """Whether it is an estimator or a booster, which may have the method `explain`."""
        return self.platform in ("sklearn", "xgboost", "lightgbm", "catboost")

    def inherited(self) -> "Traits":
        """Those that still hold for a wrapper, whose own code may change inputs and outputs."""
        return replace(
            self,
            trusted_io=False,
            takes_categorical=False,
            is_regressor=False,
            loose_shapes=False,
            not_warmed=False,
            example=None,
            check_hits=None,
            join_rows=None,
            prompts=None,
            gives_logits=False,
        )
