"""Divides files among Spark's tasks. Each task reads its own, so no row passes through the JVM."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from pyspark import RDD, SparkContext
from pyspark.sql import DataFrame

from rowcall.data.batch import Batch
from rowcall.data.dataset import DataSet, ReadOptions
from rowcall.data.part import Part
from rowcall.data.readahead import read_in_order
from rowcall.errors import InvalidInput
from rowcall.tensors import listed

_TASK_BYTES = 128 << 20


@dataclass(frozen=True)
class Share:
    """One task's consecutive parts, each with its data set's name. `number` gives the order."""

    number: int
    parts: Sequence[tuple[str, Part]]

    def batches(self, columns: dict[str, list[str]]) -> Iterator[Batch]:
        """`columns` is by data set."""

        def read(name: str, part: Part) -> Iterator[Batch]:
            return (replace(batch, dataset=name) for batch in part.batches(columns[name]))

        with closing(read_in_order((read(*item) for item in self.parts), threads=1, depth=2)) as batches:
            yield from batches


def check_source(data: object, **for_files: object) -> None:
    if unknown := for_files.keys() - {"to", "partitions", *ReadOptions.__annotations__}:
        raise TypeError(f"unexpected keyword argument {listed(sorted(unknown))}")
    items = data if isinstance(data, list | tuple) else [data]
    if isinstance(data, DataFrame):
        if given := [name for name, value in for_files.items() if value is not None]:
            raise InvalidInput(f"{listed(given)}: expected with paths only, got a DataFrame")
    elif not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise InvalidInput(
            f"expected a Spark DataFrame or paths, got a {type(data).__module__}.{type(data).__name__}"
        )


def shares_of(context: SparkContext, datasets: Sequence[DataSet], partitions: int | None) -> RDD:
    """A partition for each share: by default a whole number of them for each core, of about 128 MiB."""
    if partitions is not None and (not isinstance(partitions, int) or partitions < 1):
        raise InvalidInput(f"partitions: expected a whole number from 1 up, got {partitions!r}")
    parts = [(dataset.name, part) for dataset in datasets for part in dataset.parts()]
    size, cores = sum(file.size for dataset in datasets for file in dataset.files), context.defaultParallelism
    count = partitions or max(1, min(len(parts), cores * math.ceil(size / _TASK_BYTES / cores)))
    bounds = np.linspace(0, len(parts), count + 1).round().astype(int)
    return context.parallelize([Share(n, parts[bounds[n] : bounds[n + 1]]) for n in range(count)], count)
