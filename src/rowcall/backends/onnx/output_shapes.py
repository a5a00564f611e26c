"""The shapes that a graph's outputs really have. Exporters declare wrong ones, and the runtime allows it."""

from rowcall.checks.neighbours import Run
from rowcall.models.model import fingerprint_of
from rowcall.tensors import Signature, Tensors, TensorSpec, take_rows


def true_outputs(run: Run, signature: Signature, rows: Tensors) -> tuple[list[TensorSpec], list[str]]:
    """The outputs, with their shapes corrected from a few of `rows`, and the names of the squeezed ones.

    A squeezed output has a row axis, except in a batch of one row.
    """
    one = run(take_rows(rows, slice(1)))
    doubtful = [
        s for s in signature.outputs if one[s.name].shape[:1] != (1,) or not s.fits(one[s.name].shape)
    ]
    if not doubtful:
        return list(signature.outputs), []
    two, three = (run(take_rows(rows, slice(count))) for count in (2, 3))
    # A length that was seen holds for every request only if no input can have another shape.
    fixed = all(spec.shape and None not in spec.shape[1:] for spec in signature.inputs)
    corrected, squeezed = {}, []
    for spec in doubtful:
        first, second, third = (answer[spec.name].shape for answer in (one, two, three))
        seen = second[1:]
        if (second, third) != ((2, *seen), (3, *seen)) or first not in (seen, (1, *seen)):
            continue
        if first == seen:
            squeezed.append(spec.name)
        declared = spec.shape[1:] if spec.shape and len(spec.shape) == len(second) else (0,) * len(seen)
        axes = (d if d in (None, n) else n if fixed else None for d, n in zip(declared, seen, strict=True))
        corrected[spec.name] = TensorSpec(spec.name, spec.dtype, (None, *axes))
    return [corrected.get(spec.name, spec) for spec in signature.outputs], squeezed


def unsqueezed_fingerprint(fingerprint: str) -> str:
    """For a coupled graph with a squeezed output: a cache may hold its answers without their row axis."""
    return fingerprint_of(b"", fingerprint, "unsqueezed")
