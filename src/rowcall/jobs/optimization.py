"""`rowcall.optimize`, and the rows that a job gives to the search for a faster form."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Unpack

from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import Selector
from rowcall.data.dataset import DataSet, ReadOptions
from rowcall.data.streams import rereadable
from rowcall.errors import InvalidInput, Option
from rowcall.jobs.evaluation import evaluate
from rowcall.jobs.given_labels import LabelValues, with_labels
from rowcall.jobs.job import Inputs
from rowcall.jobs.judging import JudgingSettings, split_settings
from rowcall.jobs.method import method_for_columns
from rowcall.jobs.optimization_report import OptimizationReport
from rowcall.jobs.row_signature import RowSignature
from rowcall.loading import open_model
from rowcall.metrics import Metric
from rowcall.metrics.options import RowLoss
from rowcall.models.config import SEARCHED, ModelConfig, checked
from rowcall.models.keywords import checks_keywords
from rowcall.models.model import Model
from rowcall.models.optimization_record import ORIGINAL
from rowcall.models.option_values import one_of
from rowcall.optimizers.search import candidates_of, fastest, searching
from rowcall.tensors import Tensors, row_count, size_in_bytes
from rowcall.tensors.categorical import plain

log = logging.getLogger("rowcall")

# How much of the data is read, to choose the rows that are checked.
_MOST_ROWS, _MOST_BYTES, _LEAST_ROWS = 20_000, 128 << 20, 256


@contextmanager
def _each_notice_once() -> Iterator[None]:
    """The data is read for the check and for each candidate, with the same notices every time."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = (notice := record.getMessage()) not in said
        said.add(notice)
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@checks_keywords
def optimize(
    model: object,
    data: object = None,
    *,
    level: str = "fast",
    label: Selector | LabelValues | None = None,
    min_cosine: float | None = None,
    min_agreement: float | None = None,
    max_difference: float | None = None,
    example: object = None,
    metrics: Sequence[str | Metric | RowLoss] | None = None,
    inputs: Mapping[str, Selector] | Selector | None = None,
    on_error: str = "stop",
    missing_as_nan: bool = False,
    **settings: Unpack[JudgingSettings],
) -> OptimizationReport:
    """Build, check and time each faster form of the model. The report's `model` is the one that was kept.

    They are checked on rows of `data` and `example`. `level` is "exact", or "fast" within the three bounds.
    With a `label`, each is also evaluated on all the data, and the other options are those of `evaluate`.
    The result is stored, so that `load` with the same level and bounds finds it.
    """
    config = ModelConfig(
        optimize=checked("level", one_of(SEARCHED), level),
        min_cosine=min_cosine,
        min_agreement=min_agreement,
        max_difference=max_difference,
        example=example,
    )
    if label is not None and data is None:
        raise InvalidInput(Option("label"), " needs data")
    _, reading = split_settings(metrics, settings)
    data, label = with_labels(data, label)
    data = data if label is None else rereadable(data)  # each candidate is judged on all of it
    original = open_model(model, replace(config.without_search(), optimize="off"))
    judge = partial(
        evaluate, data=data, metrics=metrics, inputs=inputs, on_error=on_error, missing_as_nan=missing_as_nan
    )
    with ExitStack() as stack:
        stack.enter_context(_each_notice_once())
        rows = [] if data is None else rows_of(original, data, inputs, label, None, missing_as_nan, reading)
        search = stack.enter_context(searching(original, config, rows))
        # The original comes first, so that a wrong label costs no search.
        reports = {} if label is None else {ORIGINAL: judge(search.original, label=label, **settings)}
        record = search.run()
        for trial in record.trials:
            if label is not None and trial.speed:
                reports[trial.candidate] = judge(search.open(trial.candidate), label=label, **settings)
        return OptimizationReport(search.winner(record), record, reports)


def open_for_job(
    model: object,
    config: ModelConfig,
    data: object,
    *,
    inputs: Inputs,
    label: Selector | None,
    by: Selector | None,
    missing_as_nan: bool,
    **reading: Unpack[ReadOptions],
) -> Model:
    """`open_model` at a level that searches, with the job's rows to check on."""
    original = open_model(model, config.without_search())
    rows = (
        rows_of(original, data, inputs, label, by, missing_as_nan, reading)
        if candidates_of(original, config.optimize)
        else []
    )
    return fastest(original, config, rows)


def rows_of(
    model: Model,
    data: object,
    inputs: Inputs,
    label: Selector | None,
    by: Selector | None,
    missing_as_nan: bool,
    reading: ReadOptions,
) -> list[Tensors]:
    """The good rows at the start of the data, as the model's inputs."""
    dataset = DataSet(data, **reading)
    signature = RowSignature(method_for_columns(model, dataset.schema, inputs, label, by)).signature
    columns = ColumnMap(
        dataset.schema, signature, inputs=inputs, label=label, by=by, keep=[], missing_as_nan=missing_as_nan
    )
    groups: list[Tensors] = []
    rows = size = 0
    with closing(iter(dataset.batches(columns.columns))) as batches:
        for batch in batches:
            for group in columns.feed(batch).groups:
                groups.append(plain(group.inputs))
                rows, size = rows + row_count(group.inputs), size + size_in_bytes(group.inputs)
            if rows >= _MOST_ROWS or (rows >= _LEAST_ROWS and size >= _MOST_BYTES):
                break
    return groups
