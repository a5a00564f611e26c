"""Which of a method's tensors have an axis that counts rows."""

from dataclasses import dataclass
from functools import cached_property

from rowcall.models.verdict import Verdict
from rowcall.tensors import Signature


@dataclass(frozen=True)
class RowAxis:
    """The signature shows which tensors could have one, and the verdict shows whether it counts rows.

    A tensor without one is *whole*: it belongs to the request, and not to any of its rows.
    """

    signature: Signature
    verdict: Verdict

    @property
    def row_for_row(self) -> bool:
        """False if the model was seen not to give one output row for each input row."""
        return self.verdict.row_for_row or self.verdict.declared

    @property
    def takes_many_rows(self) -> bool:
        return self.row_for_row and self._inputs_have_rows

    @cached_property
    def gives_whole(self) -> bool:
        """Whether no output has a row for each row of a request."""
        return self.signature.takes_whole or (not self.row_for_row and self._inputs_have_rows)

    @property
    def outputs_count_something_else(self) -> bool:
        """Whether every axis 0 is free, but the outputs' counts such things as the boxes in an image."""
        outputs = self.signature.outputs
        return not self.row_for_row and self._inputs_have_rows and all(spec.has_rows for spec in outputs)

    def of_output(self, name: str, rank: int) -> bool:
        """Whether axis 0 of an output counts rows. The only axis of a coupled model's output does not."""
        (spec,) = [spec for spec in self.signature.outputs if spec.name == name]
        return self.verdict.independent or (spec.has_rows and rank > self.verdict.coupled)

    @property
    def _inputs_have_rows(self) -> bool:
        return all(spec.has_rows for spec in self.signature.inputs)
