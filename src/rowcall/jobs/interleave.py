"""A job's data sets as one stream of batches."""

import logging
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import get_args

from rowcall.data.batch import Batch
from rowcall.data.dataset import Batches, DataSet, ReadOptions, check_options_used
from rowcall.data.joint import Uneven, joint
from rowcall.data.streams import are_paths, are_records, rereadable
from rowcall.errors import BadData, InvalidInput, Option
from rowcall.tensors import listed

log = logging.getLogger("rowcall")

# A shell turns a glob into a data set for each file, and each one that is open has threads and buffers.
# Metrics do not depend on the order of the rows, so it does not matter which are open together.
_MAX_OPEN = 4


def open_datasets(data: object, reading: ReadOptions) -> list[DataSet]:
    """One data set, or one for each item of a list."""
    if not isinstance(data, list | tuple) or not data or are_records(data):
        return [DataSet(data, **reading)]
    # Several are read on other threads, perhaps twice, which neither a cursor nor an iterator allows.
    datasets = [DataSet(rereadable(item) if len(data) > 1 else item, **reading, alone=False) for item in data]
    check_options_used(datasets)
    names: set[str] = set()
    for number, (item, dataset) in enumerate(zip(data, datasets, strict=True), 1):
        if not are_paths(item):
            dataset.name = f"data set {number}"
        if dataset.name in names:
            raise InvalidInput(f"expected each data set once, got {dataset.name} twice")
        names.add(dataset.name)
    return datasets


def interleave(
    datasets: Sequence[DataSet], columns: Mapping[str, Sequence[str]], uneven: str
) -> Generator[Batch, None, None]:
    """The batches of all data sets. Each names its data set, and its `done` is a fraction of the total."""
    if uneven not in get_args(Uneven):
        raise InvalidInput(Option("uneven"), f": expected one of {listed(get_args(Uneven))}, got {uneven!r}")
    if len(datasets) == 1:
        (only,) = datasets
        with closing(iter(only.batches(columns[only.name]))) as own:
            yield from (replace(batch, dataset=only.name) for batch in own)
        return
    sources: dict[str, Iterable[Batch]] = {d.name: d.batches(columns[d.name]) for d in datasets}
    weights = {d.name: sum(file.size for file in d.files) or 1 for d in datasets}
    if uneven in ("stop_everyone", "reset"):
        # `joint` balances batches, whose sizes differ. Balancing rows takes their counts first.
        counts = {d.name: sum(map(len, d.batches(columns[d.name][-1:]))) for d in datasets}
        if empty := [name for name, count in counts.items() if not count]:
            raise BadData(
                Option("uneven", uneven), f": expected rows in every data set, got none in {listed(empty)}"
            )
        rows = (max if uneven == "reset" else min)(counts.values())
        log.info("each data set gives %s rows", f"{rows:,}")
        sources = {d.name: _take_rows(rows, d.batches(columns[d.name])) for d in datasets}
        weights = dict.fromkeys(sources, 1)

    names, total = list(sources), sum(weights.values())
    fractions, done = dict[str, float](), 0.0
    for start in range(0, len(names), _MAX_OPEN):
        opened = [_named(name, sources[name]) for name in names[start : start + _MAX_OPEN]]
        with closing(iter(joint(opened, prefetch=1))) as batches:
            for name, batch in batches:
                done += (batch.done - fractions.get(name, 0)) * weights[name] / total
                fractions[name] = batch.done
                yield replace(batch, dataset=name, done=min(done, 1.0))
    if fractions and (empty := [name for name in names if name not in fractions]):
        log.warning("no rows in %s", listed(empty))


def _named(name: str, batches: Iterable[Batch]) -> Generator[tuple[str, Batch], None, None]:
    return ((name, batch) for batch in batches if len(batch))


def _take_rows(rows: int, batches: Batches) -> Generator[Batch, None, None]:
    """The first `rows` rows, starting again as often as that takes."""
    given = 0
    while True:
        before = given
        for batch in batches:
            batch = batch.slice(0, min(len(batch), rows - given))
            given += len(batch)
            yield replace(batch, done=given / rows)
            if given == rows:
                return
        if given == before:
            raise BadData("a data set lost its rows while it was being read")
