"""A model as a job sees it: every tensor has a value for each row."""

from rowcall.errors import ModelError, Option
from rowcall.models.model import Model
from rowcall.models.probe.verdict import verdict_of
from rowcall.tensors import Signature, Tensors, TensorSpec, misaligned


class RowSignature:
    """A model with a tensor that has no row axis gets one row in each request.

    `signature` is the model's, with a row axis in front of each such tensor.
    """

    def __init__(self, model: Model) -> None:
        inputs, outputs = model.signature.inputs, model.signature.outputs
        self._whole_inputs = {spec.name for spec in inputs if _lacks_rows(spec)}
        self._whole_outputs = {spec.name for spec in outputs if _lacks_rows(spec)}
        verdict = verdict_of(model)
        probed = not verdict.declared and not model.traits.not_warmed
        if probed and not verdict.row_for_row and all(spec.has_rows for spec in (*inputs, *outputs)):
            # The probe saw a free axis that counts something else, such as the boxes found in an image.
            self._whole_outputs = {spec.name for spec in outputs}
        self.signature = Signature(
            [_with_rows(spec, spec.name in self._whole_inputs) for spec in inputs],
            [_with_rows(spec, spec.name in self._whole_outputs) for spec in outputs],
        )

    def request(self, row: Tensors) -> Tensors:
        """What the model takes for one row."""
        return {name: array[0, ...] if name in self._whole_inputs else array for name, array in row.items()}

    def first_row(self, request: Tensors) -> Tensors:
        return {name: array if name in self._whole_inputs else array[:1] for name, array in request.items()}

    def answer(self, outputs: Tensors, rows: int) -> Tensors:
        """What the model gave, with a row for each of the request's."""
        outputs = {name: a[None] if name in self._whole_outputs else a for name, a in outputs.items()}
        if problem := misaligned(outputs, rows):
            raise ModelError(
                f"expected an answer for each row, but {problem}; choose others with ", Option("outputs")
            )
        return outputs


def _lacks_rows(spec: TensorSpec) -> bool:
    return not spec.has_rows and (spec.shape or ())[:1] != (1,)


def _with_rows(spec: TensorSpec, whole: bool) -> TensorSpec:
    if spec.shape is None:
        return spec
    return TensorSpec(spec.name, spec.dtype, (None, *(spec.shape if whole else spec.shape[1:])))._with_hints(
        spec._hints
    )
