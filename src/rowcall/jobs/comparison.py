"""`rowcall.compare`"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Unpack

from rowcall.data.batch import Batch
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import Selector
from rowcall.data.dataset import DataSet
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import InvalidInput, Option, RowcallError
from rowcall.jobs.judging import Settings, judge_both, label_type, sorted_out
from rowcall.jobs.scorer import Scored, Scorer, limited
from rowcall.metrics import Comparison, ComparisonReport, Metric
from rowcall.metrics.options import RowLoss
from rowcall.tensors import Signature, listed

log = logging.getLogger("rowcall")

Inputs = Mapping[str, Selector] | Selector | None


def compare(
    model_a: object,
    model_b: object,
    data: object,
    *,
    label: Selector | None = None,
    metrics: Sequence[str | Metric | RowLoss] | None = None,
    inputs: Inputs = None,
    on_error: str = "stop",
    processes: bool = False,
    output_b: str | None = None,
    tolerance: float = 1e-4,
    progress: Callable[[int, float], object] | None = None,
    **settings: Unpack[Settings],
) -> ComparisonReport:
    """Run both models on every row: how often they agree, where they differ most, and how fast each is.

    With a `label`, the report also has each model's metrics and a paired test. The options are `evaluate`'s.
    """
    options, reading = sorted_out(metrics, settings)
    dataset = DataSet(data, **reading)
    with (
        JobEngine(model_a, processes=processes) as engine_a,
        JobEngine(model_b, processes=processes) as engine_b,
    ):
        a, b = Scorer(engine_a, on_error), Scorer(engine_b, on_error)
        comparison = Comparison(
            a.signature.outputs,
            b.signature.outputs,
            a.classes,
            b.classes,
            options,
            labelled=label is not None,
            output_b=output_b,
            tolerance=tolerance,
        )
        schema = dataset.schema
        known = b.classes if a.classes is None else a.classes
        kind = label_type(schema, label, a.signature.outputs, known, options)
        sides = []
        for name, scorer, other in (("A", a, b), ("B", b, a)):
            own = _own_inputs(inputs, scorer.signature, other.signature)
            with _about(name):
                columns = ColumnMap(
                    schema, scorer.signature, inputs=own, label=label, keep=[], label_type=kind
                )
            log.info("model %s: %s", name, columns)
            sides.append(_Side(name, scorer, columns))
        rows = 0
        with closing(
            iter(dataset.batches([*sides[0].columns.columns, *sides[1].columns.columns]))
        ) as batches:
            for turn, batch in enumerate(limited(batches, a, b)):
                # Whichever goes first shares the CPUs with the reader, so they take turns at that.
                scored = {side.name: side.score(batch) for side in sides[:: -1 if turn % 2 else 1]}
                judge_both(comparison, scored["A"], scored["B"], sides[0].columns.label, skip_bad=a.keeps)
                rows += len(batch)
                if progress:
                    progress(rows, batch.done)
    seconds_a, seconds_b = (side.seconds for side in sides)
    report = comparison.report((rows / seconds_a, rows / seconds_b) if rows else None)
    if seconds_a + seconds_b < 1:
        return replace(
            report, notes=(*report.notes, "The speeds are rough: the models ran for under a second.")
        )
    return report


class _Side:
    """One model, timed while the other is idle."""

    def __init__(self, name: str, scorer: Scorer, columns: ColumnMap) -> None:
        self.name, self.columns, self._scorer = name, columns, scorer
        self.seconds = 0.0

    def score(self, batch: Batch) -> Scored:
        feed = self.columns.feed(batch, labels=True)
        began = perf_counter()
        with _about(self.name):
            scored = self._scorer.finish(self._scorer.start(batch, feed))
        self.seconds += perf_counter() - began
        return scored


@contextmanager
def _about(model: str) -> Iterator[None]:
    try:
        yield
    except RowcallError as error:
        raise type(error)(f"model {model}: ", error) from error.__cause__


def _own_inputs(inputs: Inputs, own: Signature, other: Signature) -> Inputs:
    """A model's share of `inputs`. Two models of one input each get the same columns, whatever its name."""
    if not isinstance(inputs, Mapping):
        return inputs
    ours, theirs = ([spec.name for spec in signature.inputs] for signature in (own, other))
    if unknown := [name for name in inputs if name not in ours + theirs]:
        known = listed(dict.fromkeys(ours + theirs))
        raise InvalidInput(Option("inputs"), f": neither model has the input {listed(unknown)}, only {known}")
    if len(ours) == len(theirs) == len(inputs) == 1:
        return {ours[0]: next(iter(inputs.values()))}
    return {name: selector for name, selector in inputs.items() if name in ours}
