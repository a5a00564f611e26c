"""The neighbour test: rows whose answers are known run again, beside other rows."""

from collections.abc import Callable, Sequence

from rowcall.checks.closeness import Tolerance, first_difference
from rowcall.tensors import Array, Tensors, misaligned, take_rows

Run = Callable[[Tensors], Tensors]


class Misaligned(Exception):
    """A batch's outputs do not have one row for each of its rows."""


def run_rows(run: Run, inputs: Tensors, batch: Sequence[int] | Array) -> Tensors:
    """The answers when these rows of `inputs` form a batch. A row may come several times."""
    outputs = run(take_rows(inputs, batch))
    if problem := misaligned(outputs, len(batch)):
        raise Misaligned(problem)
    return outputs


def neighbour_effect(
    run: Run, inputs: Tensors, known: Tensors, batch: list[int], places: list[int], tolerance: Tolerance
) -> str | None:
    """How the rows at these `places` of `batch` differ from their answers in `known`, if they do."""
    got = take_rows(run_rows(run, inputs, batch), places)
    return first_difference(take_rows(known, [batch[place] for place in places]), got, tolerance)
