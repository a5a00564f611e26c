"""The owner of a running model's verdict on its rows, and of all that is still being learned about it."""

import logging
from contextlib import suppress

from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.models.model import Model
from rowcall.models.probe.experiment import Run
from rowcall.models.probe.real_rows import RealRowProbe
from rowcall.models.probe.verdict import Verdict, verdict_of
from rowcall.tensors import Tensors, misaligned

log = logging.getLogger("rowcall")


class IndependenceMonitor:
    """`independent` and `coupled` are both False while the verdict is undecided."""

    verdict: Verdict
    independent: bool
    coupled: bool

    def __init__(self, model: Model, *, caching: bool) -> None:
        self._model, self._caching = model, caching
        self._real_rows = RealRowProbe()
        self._adopt(verdict_of(model))

    @property
    def cacheable(self) -> bool:
        """Whether the same input is known to get the same answer."""
        repeatable = self._model.traits.trusted_io or self.independent or self._real_rows.repeatable
        return repeatable and not self.verdict.random

    def needs_probe(self, inputs: Tensors) -> bool:
        """Whether these inputs must be probed before they are merged, split or cached."""
        if self.independent:
            return bool(self._real_rows.only_magnitude) and self._real_rows.has_other_magnitude(inputs)
        return not self.coupled or (self._caching and not self.cacheable and not self.verdict.random)

    def probe(self, run: Run, inputs: Tensors, config: str = "") -> None:
        if self.coupled:  # all that is left to learn is whether it is random
            with suppress(InvalidInput, ModelError):  # the request meets the same failure when it runs
                self.verdict = self._real_rows.repeat(run, inputs) or self.verdict
        elif (verdict := self._real_rows.examine(run, inputs, config)) != "auto" and not self.coupled:
            self._adopt(verdict)
            with suppress(AttributeError):  # the user's class may have a read-only property
                self._model.independence = verdict

    def check_row_count(self, inputs: Tensors, outputs: Tensors) -> None:
        # A graph's free axis need not count rows, so there the probe decides. In a signature that someone
        # wrote or that an example showed, it does.
        if not self.verdict.row_for_row or (self._model.traits.trusted_io and not self.independent):
            return
        counts = set(map(len, inputs.values()))
        if len(counts) == 1 and (problem := misaligned(outputs, counts.pop())):
            raise ModelError(
                f"the model returned the wrong number of rows: {problem}. If its outputs are not one a row, "
                "load it with ",
                Option("independence", "coupled"),
            )

    def _adopt(self, verdict: Verdict) -> None:
        self.verdict, self.independent, self.coupled = verdict, verdict == "independent", verdict == "coupled"
        if self.coupled and not verdict.declared:
            notice = "%r is coupled: %s. Each request will run alone and whole."
            if verdict.row_for_row:
                override = Option("independence", "independent")
                log.warning(
                    notice + " To batch it anyway, load it with %s.", self._model, verdict.reason, override
                )
            else:
                log.warning(notice, self._model, verdict.reason)
