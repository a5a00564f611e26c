"""`predict` into a folder of parts, for either runner."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial, reduce
from itertools import takewhile
from typing import Any

import msgspec
import pyarrow as pa

from rowcall.data.dataset import DataSet
from rowcall.errors import InvalidInput, Option
from rowcall.host import usable_cpus
from rowcall.jobs.interleave import interleave
from rowcall.jobs.job import Progress, ScoredByModel
from rowcall.jobs.local import planned, reporting
from rowcall.jobs.parts.folder import PartsFolder
from rowcall.jobs.parts.manifest import SAMPLE_ROWS, Manifest, manifest_of
from rowcall.jobs.parts.shares import Share, ShareSize, divide, pieces_of, share_count, shares_of
from rowcall.jobs.predict_job import PredictJob, Written, WrittenPart
from rowcall.jobs.scorer import Scorer
from rowcall.tensors import TensorSpec

log = logging.getLogger("rowcall")

_LOCAL_SHARES = 8  # a finished share is not read again, but each begins with a wait for its first rows
_LOCAL_THREADS = 4


class FixedTypesJob(PredictJob):
    """Every part gives a column the same type, so each output's rank is fixed before they start."""

    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        super().plan(scorers, schemas)
        self.outputs = [_with_known_rank(spec, scorers[0]) for spec in self.outputs]


class FolderJob(FixedTypesJob):
    """It is planned as any job is. `write` then has a runner do the shares that are not finished."""

    def __init__(self, job: PredictJob, dataset: DataSet, reading: Mapping[str, object], resume: bool):
        vars(self).update(vars(job), input_files=())
        if resume and not dataset.files:
            raise InvalidInput(Option("resume"), ": expected files, since other data may have changed unseen")
        self._folder = PartsFolder(job.to, dataset.files, resume)
        self._dataset, self.pieces = dataset, pieces_of([dataset]) if dataset.files else []
        self._options = _given_options(job, reading)
        self._earlier = self._folder.manifest() if resume else None
        if self._earlier and self._earlier.version == 1:
            self.pieces = [p._replace(source=replace(p.source, keeps_blank_rows=False)) for p in self.pieces]

    def __getstate__(self) -> dict[str, Any]:
        """A task needs nothing that grows with the number of files."""
        return vars(self) | dict.fromkeys(["_dataset", "pieces", "_earlier", "_manifest"])

    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        super().plan(scorers, schemas)
        self._manifest = manifest_of(
            self, scorers[0], self._dataset, self.pieces, self._options, self._earlier
        )
        if self._earlier is None:
            owner = self._folder.manifest() if self._folder.has_parts() else None
            if owner and (not self.pieces or self._manifest.changes_from(owner)):
                raise InvalidInput(
                    f"{self._folder.name} holds the finished parts of another job. Remove it, or change ",
                    Option("to"),
                )
            return
        if changes := self._manifest.changes_from(self._earlier):
            raise InvalidInput(
                f"cannot resume {self._folder.name}: ",
                *[part for change in changes for part in ("; ", *change)][1:],
                ". Undo that, or remove the folder to start afresh",
            )
        if "answers" in self._manifest.model:
            log.warning(
                "%s has no fingerprint in this job, so it was known by its code and its first %d answers",
                *(scorers[0].model_title, SAMPLE_ROWS),
            )

    def output_path(self, part: int) -> str:
        # A part appears only when complete, so a task that runs twice just replaces its own files.
        return self._folder.part(part)

    def part_like(self) -> str:
        return self._folder.marker_path

    def collect(self, results: Iterable[ScoredByModel], part: int) -> WrittenPart:
        written = super().collect(self._while_ours(results), part)
        self._folder.record(part, written._asdict())
        return written

    def _while_ours(self, results: Iterable[ScoredByModel]) -> Iterator[ScoredByModel]:
        yield from results
        self._folder.check_ours()  # just before the part is put in place

    def write(self, sizes: Sequence[ShareSize], run: Callable[[list[Share]], WrittenPart]) -> WrittenPart:
        """`sizes` divide a new job. One that is resumed stays divided as it was."""
        manifest = self._earlier or msgspec.structs.replace(self._manifest, shares=sizes)
        if manifest.total is not None:
            self._folder.finish(manifest)
            log.info("%s was already complete", self._folder.name)
            return WrittenPart(**manifest.total)
        shares, counts = self._begin(manifest)
        try:
            total = reduce(self.merge, [*counts, run(shares)] if shares else counts)
        except BaseException:
            if self.pieces:
                log.info("to keep the finished parts, run it again with %s", Option("resume", True))
            raise
        self._folder.check_ours()
        self._folder.finish(msgspec.structs.replace(manifest, total=total._asdict()))
        return total

    def _begin(self, manifest: Manifest) -> tuple[list[Share], list[WrittenPart]]:
        """The shares that are left to do, and the counts of the parts that are kept."""
        shares = shares_of(self.pieces, manifest.shares)
        if self._earlier is None:
            self._folder.begin(manifest)
            return shares, []
        finished = {number: WrittenPart(**counts) for number, counts in self._folder.finished().items()}
        # A part's first row is known only if the parts before it in its share are.
        kept = [list(takewhile(finished.__contains__, share.numbers)) for share in shares]
        numbers = [number for own in kept for number in own]
        self._folder.begin(kept=numbers)
        rows, parts = sum(finished[number].rows for number in numbers), shares[-1].numbers.stop
        log.info("keeping %s of %s parts, with %s rows", f"{len(numbers):,}", f"{parts:,}", f"{rows:,}")
        left = [
            replace(share, finished=[finished[number].rows for number in own])
            for share, own in zip(shares, kept, strict=True)
            if len(own) < len(share.numbers)
        ]
        return left, [finished[number] for number in numbers]


def predict_locally(
    job: FolderJob, model: object, dataset: DataSet, progress: Progress | None, **engine: Any
) -> Written:
    def run(scorer: Scorer, shares: list[Share]) -> WrittenPart:
        if not job.pieces:  # a table or a stream, whose size may be unknown
            with closing(interleave([dataset], job.columns, "relocate")) as batches:
                return job.run_part([scorer], batches, on_batch=reporting(progress))
        on_batch, threads = reporting(progress, job.pieces[-1].stop), min(usable_cpus(), _LOCAL_THREADS)
        return reduce(job.merge, (share.run(job, scorer, threads, on_batch) for share in shares))

    sizes = divide(job.pieces, share_count(job.pieces, _LOCAL_SHARES), cut=True)
    with planned(job, [model], [dataset], **engine) as (scorer,):
        total = job.write(sizes, partial(run, scorer))
    return job.finish(total)


def _given_options(job: PredictJob, reading: Mapping[str, object]) -> dict[str, object]:
    """Every option of the job and of the readers, so that a new one is compared too."""
    defaults = {field.name: field.default for field in fields(job)}
    defaults |= {name: known.default for name, known in inspect.signature(DataSet).parameters.items()}
    given = {field.name: getattr(job, field.name) for field in fields(job)} | dict(reading)
    del given["to"], given["input_files"]
    return {
        name: value for name, value in given.items() if repr(value) not in ("None", repr(defaults.get(name)))
    }


def _with_known_rank(spec: TensorSpec, scorer: Scorer) -> TensorSpec:
    if spec.shape is not None:
        return spec
    if (sample := scorer.sample()) is None or spec.name not in sample:
        raise InvalidInput(
            f"output {spec.name!r}: Spark and a folder of parts need its rank. Load the model with ",
            Option("example"),
        )
    return TensorSpec(spec.name, spec.dtype, [None] * sample[spec.name].ndim).with_column(spec.column)
