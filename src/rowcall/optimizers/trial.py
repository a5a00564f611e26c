"""One candidate's trial: it is built, checked against the original, and timed."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
from msgspec.structs import replace

from rowcall.checks.closeness import OTHER_BATCH
from rowcall.checks.made_up_rows import other_lengths, usual_rows
from rowcall.checks.neighbours import neighbour_effect
from rowcall.errors import InvalidInput, ModelError, OutOfMemory, RowcallError
from rowcall.models.model import Model, call
from rowcall.models.optimization_record import Speed, Trial
from rowcall.models.with_options import WithOptions
from rowcall.optimizers import check_rows
from rowcall.optimizers.bounds import Agreement, Bounds
from rowcall.optimizers.candidates.candidate import Candidate
from rowcall.optimizers.graph.candidate import files_in
from rowcall.optimizers.network import FasterNetwork, network_of, with_network
from rowcall.tensors import Tensors, join_rows, row_count, row_shapes, size_in_bytes, take_rows
from rowcall.tensors.methods import DEFAULT

_SIZES = (1, 2, 3, 16)  # of the batches that are checked
_EXACT_ROWS = 3 * sum(_SIZES)  # a wrong export shows on any row, where a lost label is rare
_ROUNDS, _ROUND_SECONDS = 3, 0.05


def run_trial(
    model: Model, candidate: Candidate, rows: check_rows.CheckRows, bounds: Bounds, folder: Path
) -> Trial:
    try:
        return _trial(model.methods[rows.method], candidate, rows, bounds, folder)
    except Exception as error:
        status = "failed" if isinstance(error, OSError | MemoryError | OutOfMemory) else "rejected"
        return Trial(candidate=candidate.name, level=candidate.level, status=status, reason=_cause(error))


def _trial(
    model: Model, candidate: Candidate, rows: check_rows.CheckRows, bounds: Bounds, folder: Path
) -> Trial:
    groups = list(rows.groups) or usual_rows(model)
    sample = sample_of(model, groups)
    batch = _network_batch(model, sample)
    candidate.build(network_of(model), batch, folder)
    faster = with_network(model, lambda network: FasterNetwork(network, candidate, files_in(folder)))
    others = [_repeated(sample, sum(_SIZES))] if row_count(sample) < sum(_SIZES) else []
    others += other_lengths(model.signature, _repeated(sample, 3))
    trial = checked(model, faster, candidate, groups, bounds, others)
    if trial.status == "passed":
        too_few = f"it ran only {trial.rows} of the rows, and must be checked on {check_rows.ENOUGH}"
        has_too_few = candidate.level == "fast" and trial.rows < check_rows.ENOUGH
        problem = too_few if has_too_few else _coupling(network_of(faster), batch)
        if not problem and rows.method != DEFAULT and candidate.exact_network:
            problem = _difference_in_tensors(network_of(model), network_of(faster), batch)
        trial = replace(trial, status="rejected", reason=problem) if problem else trial
    return timed(trial, model, faster, sample)


def checked(
    original: Model,
    faster: Model,
    candidate: Candidate,
    groups: Sequence[Tensors],
    bounds: Bounds,
    others: Sequence[Tensors] = (),
) -> Trial:
    """Compare their answers in batches of several sizes. The `others` are compared too, but not counted."""
    exact = candidate.level != "fast"
    agreement, network = Agreement(original, None if exact else bounds), network_of(faster)
    assert isinstance(network, FasterNetwork)
    before = network.passed_on
    rows = compare(original, faster, check_rows.thinned(groups, _EXACT_ROWS) if exact else groups, agreement)
    rows -= network.passed_on - before
    compare(original, faster, others, agreement)
    problem = agreement.problem() or (None if rows > 0 else "it ran none of the rows")
    return Trial(
        candidate=candidate.name,
        level=candidate.level,
        status="rejected" if problem else "passed",
        reason=problem or "",
        rows=max(rows, 0),
        differences=agreement.differences(),
    )


def compare(original: Model, faster: Model, groups: Sequence[Tensors], agreement: Agreement) -> int:
    """Returns how many rows were compared."""
    rows, sizes = 0, cycle(_SIZES)
    for group in groups:
        start = 0
        while start < row_count(group):
            batch = take_rows(group, slice(start, start := start + next(sizes)))
            for inputs, expected in _answers(original, batch):
                agreement.add(expected, call(faster, inputs))
                rows += row_count(inputs)
    return rows


def sample_of(model: Model, groups: Sequence[Tensors]) -> Tensors:
    """A few rows of one shape that the model runs."""
    for group in groups:
        (few,) = check_rows.thinned([group], _batch_size(group))
        if parts := [inputs for inputs, _ in _answers(model, few)]:
            return join_rows(parts)
    raise ModelError("the original ran no row to check it on")


def timed(trial: Trial, original: Model, faster: Model, sample: Tensors) -> Trial:
    """Both take turns. On a CPU the clock is this process's CPU time, which other programs hardly disturb."""
    size = _batch_size(sample)
    clock = time.perf_counter if original.traits.on_gpu else time.process_time
    singles = [take_rows(sample, [row]) for row in range(min(row_count(sample), size // 4))]
    speeds = []
    for batches in (singles, [_repeated(sample, size)]):
        rounds = [[_speed(model, batches, clock) for model in (original, faster)] for _ in range(_ROUNDS)]
        speeds.append([median(side) for side in zip(*rounds, strict=True)])
    before, after = (Speed(*pair) for pair in zip(*speeds, strict=True))
    return replace(trial, batch_rows=size, speed=after, original_speed=before)


def _speed(model: Model, batches: Sequence[Tensors], clock: Callable[[], float]) -> float:
    began, rows = clock(), 0
    while (seconds := clock() - began) < _ROUND_SECONDS or not rows:
        for batch in batches:
            call(model, batch)
            rows += row_count(batch)
    return rows / seconds


def _cause(error: BaseException) -> str:
    """One line. An exporter wraps the cause in a page of advice."""
    if isinstance(error, RowcallError):
        return f"{' '.join(str(error).split()):.300}"
    while error.__cause__:
        error = error.__cause__
    first = str(error).strip().partition("\n")[0]
    return f"it could not be built: {type(error).__name__}: {first:.200}"


def _coupling(network: Model, batch: Tensors) -> str | None:
    """Rounding depends on a batch's shape, however coarse it is, but not on the other rows' values."""
    run, count, together = partial(call, network), row_count(batch), call(network, batch)
    for row in {0, count // 2, count - 1}:
        if change := neighbour_effect(run, batch, together, [row] * count, [row], OTHER_BATCH):
            return f"it couples rows: {change} when a row got other neighbours"
    return None


def _difference_in_tensors(network: Model, faster: Model, batch: Tensors) -> str | None:
    """The default method gives callers the network itself, in batches and shapes that raw rows never had."""
    agreement = Agreement(network, None)
    others = other_lengths(network.signature, _repeated(batch, 3))
    compare(network, faster, [_repeated(batch, 6), *others], agreement)
    return agreement.problem()


def _answers(model: Model, batch: Tensors) -> Iterator[tuple[Tensors, Tensors]]:
    """Inputs and outputs, without the rows that the model refuses."""
    try:
        outputs = call(model, batch)
    except (InvalidInput, ModelError):
        for row in range(row_count(batch)) if row_count(batch) > 1 else ():
            yield from _answers(model, take_rows(batch, [row]))
    else:
        yield batch, outputs


def _network_batch(model: Model, sample: Tensors) -> Tensors:
    """What the network is given for these rows. Of a text model's batches, it is the one with most rows."""
    if network_of(model).signature.inputs == model.signature.inputs:
        return sample
    seen: list[Tensors] = []

    class Recorder(WithOptions):
        def run(self, inputs: Tensors, **config: str) -> Tensors:
            seen.append(inputs)
            return super().run(inputs)

    call(with_network(model, Recorder), sample)
    if max(map(row_count, seen)) == 1:  # each row ran alone
        return join_rows([batch for batch in seen if row_shapes(batch) == row_shapes(seen[0])])
    return max(seen, key=lambda batch: (min(row_count(batch), 4), size_in_bytes(batch)))


def _batch_size(rows: Tensors) -> int:
    """Of the batch that is timed. Rows as large as images get a small one."""
    files = any(isinstance(value, bytes) for array in rows.values() for value in array.flat[:1])
    return 8 if files or size_in_bytes(take_rows(rows, [0])) > 1 << 16 else 32


def _repeated(rows: Tensors, count: int) -> Tensors:
    return take_rows(rows, np.arange(count) % row_count(rows))
