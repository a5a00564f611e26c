"""`rowcall.predict`"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, Unpack

from rowcall.data.dataset import DataSet, Reading
from rowcall.data.mapping import ColumnMap
from rowcall.data.names import Selector
from rowcall.data.writer import Writer
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import InvalidInput
from rowcall.jobs.scoring import Scorer
from rowcall.jobs.top_k import TopK
from rowcall.metrics import Options
from rowcall.tensors import TensorSpec

log = logging.getLogger("rowcall")


class Written(NamedTuple):
    """`rows` includes the `bad_rows`."""

    rows: int
    bad_rows: int


def predict(
    model: object,
    data: object,
    *,
    to: str | os.PathLike[str],
    inputs: Mapping[str, Selector] | Selector | None = None,
    label: Selector | None = None,
    keep: Selector | None = None,
    on_error: str = "stop",
    cache: object = None,
    top_k: int | None = None,
    output: str | None = None,
    classes: Sequence[object] | str | None = None,
    progress: Callable[[int, float], object] | None = None,
    **reading: Unpack[Reading],
) -> Written:
    """Write the model's outputs for each row of `data` to the file `to`, which appears only when complete.

    `inputs` maps an input to its columns, `label` is a column that must not feed the model, and `keep`
    chooses those that pass through. `top_k` writes the best `classes` in place of the `output` of scores.
    `progress` is called with the rows and the fraction done. `reading` says how to read the files.
    """
    if top_k is None and (output is not None or classes is not None):
        raise InvalidInput("--output and --classes go with --top-k; to choose outputs, give --outputs")
    dataset = DataSet(data, **reading)
    with JobEngine(model, cache=cache) as engine:
        scorer = Scorer(engine, on_error)
        columns = ColumnMap(dataset.schema, scorer.signature, inputs=inputs, label=label, keep=keep)
        specs: Sequence[TensorSpec] = scorer.signature.outputs
        top = None
        if top_k is not None:
            top = TopK(top_k, specs, Options(classes=classes).class_names or scorer.classes, output)
            specs = top.outputs
        log.info("%s", columns)
        rows = bad_rows = 0
        with (
            Writer(to, columns.kept, specs, inputs=dataset.files, errors=scorer.keeps) as writer,
            closing(iter(dataset.batches(columns.columns))) as batches,
            closing(scorer.score(batches, columns.feed)) as results,
        ):
            for scored in results:
                answers = [(a.rows, top.apply(a.outputs) if top else a.outputs) for a in scored.answers]
                writer.write(scored.batch, answers, scored.errors)
                rows, bad_rows = rows + len(scored.batch), bad_rows + len(scored.errors)
                if progress:
                    progress(rows, scored.batch.done)
    log.info("wrote %s to %s", f"{rows:,} row{'s' * (rows != 1)}", to)
    if bad_rows:
        log.warning("bad rows, written with their error and no outputs: %s", f"{bad_rows:,}")
    return Written(rows, bad_rows)
