"""The owner of a running model's verdict on its rows, and of all that is still being learned about it."""

import logging
import math
import random
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from time import monotonic

import numpy as np

from rowcall.engine.audit_budget import AuditBudget
from rowcall.engine.batching.batch_sizer import TARGET_SECONDS, most_rows
from rowcall.engine.stats import Counters
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.probe.experiment import Run
from rowcall.models.probe.kinds import Kinds, input_kinds, output_kinds
from rowcall.models.probe.real_rows import RealRowProbe
from rowcall.models.probe.recheck import SHAPE_VARIES, Finding, parts_of, recheck_batch, recheck_cached
from rowcall.models.probe.verdict import Verdict, verdict_of
from rowcall.tensors import Tensors, misaligned, row_count, row_shapes, size_in_bytes, take_rows
from rowcall.tensors.closeness import first_difference

log = logging.getLogger("rowcall")

_PROBED_ROWS = 8  # the largest batch of the first probe
_LARGER = 1.25  # times the largest batch that was checked
_DOUBTS, _AMONG = 3, 100  # so many doubtful audits of the cache, among the last so many, are a mismatch
_REMEMBERED_SHAPES = 1024


class RowsCoupled(ModelError):
    """Ends a request whose rows were regrouped by rowcall itself, once the model turns out to be coupled."""


class IndependenceMonitor:
    """`independent` and `coupled` are both False while the verdict is undecided.

    An independent verdict covers only the kinds of batch on which it was checked. Each new kind is checked
    before its answers are used, and a sample is audited afterwards. Workers share the monitor with no lock:
    two of them may check the same kind, and a verdict only ever moves toward coupled.
    """

    verdict: Verdict
    independent: bool
    coupled: bool

    def __init__(self, model: Model, config: ModelConfig, counters: Counters) -> None:
        self._model, self._config, self._counters = model, config, counters
        self._real_rows = RealRowProbe(model.traits.tolerance)
        #: Why no cached answer of this model can be trusted, once an audit has found a wrong one.
        self.failed_audit: str | None = None
        tolerance = model.traits.tolerance
        self._tolerance = tolerance.no_finer_than(2) if model.traits.on_gpu else tolerance  # for TF32
        self._checked_kinds: set[Hashable] = set()
        self._checked_rows = _PROBED_ROWS
        self._checked_request_rows: float = _PROBED_ROWS  # infinite once the limit on a batch was reached
        self._output_shapes: dict[Hashable, Hashable] = {}  # by input shapes
        shapes = [spec.shape for spec in model.signature.outputs]
        self._shapes_may_vary = model.traits.loose_shapes or any(s is None or None in s[1:] for s in shapes)
        self._rounds = model.traits.trusted_io
        self._budget, self._doubts = AuditBudget(monotonic()), deque[bool](maxlen=_AMONG)
        self._adopt(verdict_of(model))

    @property
    def cacheable(self) -> bool:
        """Whether the same input is known to get the same answer."""
        repeatable = self._model.traits.trusted_io or self.independent or self._real_rows.repeatable
        return repeatable and not self.verdict.random and not self.failed_audit

    def needs_probe(self, inputs: Tensors) -> bool:
        """Whether these inputs must be probed before they are merged, split or cached."""
        if self.independent:
            return bool(self._real_rows.only_magnitude) and self._real_rows.has_other_magnitude(inputs)
        if not self.coupled:
            return True
        return self._config.cache is not None and not (
            self.cacheable or self.verdict.random or self.failed_audit
        )

    def probe(self, run: Run, inputs: Tensors, config: str = "") -> None:
        if self.coupled:  # all that is left to learn is whether it is random
            with suppress(InvalidInput, ModelError):  # the request meets the same failure when it runs
                self.verdict = self._real_rows.repeat(run, inputs) or self.verdict
        elif (verdict := self._real_rows.examine(run, inputs, config)) != "auto":
            self._change_to(verdict)

    def is_new_request(self, inputs: Tensors, rows: int) -> bool:
        """Whether a request must be checked before it is answered in parts, or from the cache."""
        if not self._checking or rows < 2:
            return False
        return rows > _LARGER * self._checked_request_rows or bool(self._new(input_kinds(inputs)))

    def check_request(self, run: Run, inputs: Tensors, rows: int) -> None:
        """Run as much of a new kind of request as the limits on a batch allow, whole and in parts."""
        witnesses = [row for rows in self._new(input_kinds(inputs)).values() for row in rows]
        most = most_rows(size_in_bytes(inputs) // rows, on_gpu=self._model.traits.on_gpu)
        most = max(_PROBED_ROWS, min(most, self._config.max_batch or most))
        count = min(rows, _PROBED_ROWS)
        wanted = min(rows, most) if rows > _LARGER * self._checked_request_rows else count
        sample = outputs = None
        with suppress(InvalidInput, ModelError):  # a bad row fails its request later, and proves nothing here
            while True:
                spread = np.linspace(0, rows - 1, count).astype(int).tolist()
                batch = take_rows(
                    inputs, sorted([*dict.fromkeys(witnesses + spread)][: max(count, min(most, 64))])
                )
                began = monotonic()
                sample, outputs = batch, run(batch)
                growth = min(16, 2 * TARGET_SECONDS / max(monotonic() - began, 1e-6))
                if count >= wanted or growth < 2:
                    break
                count = min(wanted, int(count * growth))
            checked = math.inf if count < min(rows, wanted) or count == most else count
            self._checked_request_rows = max(self._checked_request_rows, checked)
        if sample is not None and outputs is not None and self._checking:
            self._check(run, sample, outputs, self._kinds(sample, outputs))

    def after_run(self, run: Run, inputs: Tensors, outputs: Tensors, rows: int, seconds: float) -> None:
        """For a batch that is not one caller's whole request: check it if it is new, or audit it if due."""
        if not self._checking or rows < 2:
            return
        kinds = self._kinds(inputs, outputs)
        self._budget.earn(seconds)
        if rows > _LARGER * self._checked_rows or not self._checked_kinds.issuperset(kinds):
            self._check(run, inputs, outputs, kinds)
        elif self._budget.allows_batch(seconds / rows):
            began, special = monotonic(), [row for rows in kinds.values() for row in rows]
            sample = {random.randrange(rows), random.choice(special) if special else random.randrange(rows)}
            finding = recheck_batch(
                run, inputs, outputs, [np.array([row]) for row in sample], self._tolerance
            )
            self._note(finding, audit=True)
            self._budget.spent_on_batch(monotonic() - began)

    def wants_audit(self, hits: int) -> bool:
        """Count hits of the cache, and say whether one of them should run again."""
        watched = self._checking or (self.coupled and not self._model.traits.trusted_io)
        return watched and self._budget.allows_hit(hits, monotonic())

    def audit_hit(self, run: Run, inputs: Tensors, cached: Tensors) -> None:
        """`inputs` are one row, or a coupled model's whole request."""
        began = monotonic()
        with suppress(InvalidInput, ModelError):
            if self.independent:
                finding = recheck_cached(run, inputs, cached, self._tolerance, rounds=self._rounds)
                self._doubts.append(finding.doubt is not None)
                self._note(Finding(finding.doubt) if sum(self._doubts) >= _DOUBTS else finding, audit=True)
            elif change := first_difference(cached, run(inputs), self._tolerance):
                self._note(Finding(f"{change} when a request from the cache ran again"), audit=True)
        self._budget.spent_on_hit(monotonic() - began, monotonic())

    def check_outputs(self, inputs: Tensors, outputs: Tensors, config: str) -> None:
        """For every run: the outputs have a row for each row, and a shape that the inputs' shape decides."""
        # A graph's free axis need not count rows, so there the probe decides. In a signature that someone
        # wrote or that an example showed, it does.
        trusted = self._model.traits.trusted_io
        if not self.verdict.row_for_row or (trusted and not self.independent):
            return
        counts = set(map(len, inputs.values()))
        if len(counts) != 1:
            return
        if problem := misaligned(outputs, rows := counts.pop()):
            if trusted and self._checking:
                self._change_to(Verdict("coupled", problem))
                return
            raise ModelError(
                f"the model returned the wrong number of rows: {problem}. If its outputs are not one a row, "
                "load it with ",
                Option("independence", "coupled"),
            )
        if self._shapes_may_vary and self._checking and rows:
            if len(self._output_shapes) >= _REMEMBERED_SHAPES:
                self._output_shapes.clear()
            shapes = row_shapes(outputs)
            if self._output_shapes.setdefault((row_shapes(inputs), config), shapes) != shapes:
                self._note(Finding(SHAPE_VARIES))

    def distrust(self, reason: str) -> None:
        """An audit has found a wrong answer, in this process or in an earlier one with the same cache."""
        if not self.failed_audit:
            self.failed_audit = reason
            if self.coupled:
                self._counters.revoked()
            self._change_to(Verdict("coupled", reason, row_for_row=self.verdict.row_for_row))
            if self._config.cache is not None:
                log.warning("%r is no longer cached: %s.", self._model, reason)

    def error(self) -> RowsCoupled:
        return RowsCoupled(
            f"{self._model!r} turned out to be coupled: {self.verdict.reason}. The rows that it answered "
            "before are in doubt. To run each row alone, give ",
            Option("independence", "coupled"),
        )

    def _kinds(self, inputs: Tensors, outputs: Tensors) -> Kinds:
        return input_kinds(inputs) | output_kinds(outputs) if self._shapes_may_vary else input_kinds(inputs)

    def _new(self, kinds: Kinds) -> Kinds:
        return {kind: rows for kind, rows in kinds.items() if kind not in self._checked_kinds}

    def _check(self, run: Run, inputs: Tensors, outputs: Tensors, kinds: Kinds) -> None:
        count, witnesses = row_count(inputs), [row for rows in self._new(kinds).values() for row in rows]
        finding = recheck_batch(run, inputs, outputs, parts_of(count, witnesses), self._tolerance)
        self._note(finding)
        if not finding.mismatch and not finding.doubt:  # after a doubt, the next such batch is checked too
            self._checked_kinds.update(kinds)
            self._checked_rows = max(self._checked_rows, count)

    def _note(self, finding: Finding, *, audit: bool = False) -> None:
        self._rounds = self._rounds or finding.rounds
        if finding.mismatch and audit:
            self.distrust(finding.mismatch)
        elif finding.mismatch:
            self._real_rows.repeatable = False  # it may be random, which the next request will show
            self._change_to(Verdict("coupled", finding.mismatch, row_for_row=True))

    def _change_to(self, verdict: Verdict) -> None:
        if self.coupled:
            return
        if self.independent and verdict == "coupled":
            self._counters.revoked()
        self._adopt(verdict)
        with suppress(AttributeError):  # the user's class may have a read-only property
            self._model.independence = self.verdict

    def _adopt(self, verdict: Verdict) -> None:
        self.verdict, self.independent, self.coupled = verdict, verdict == "independent", verdict == "coupled"
        self._checking = self.independent and not verdict.declared
        if self.coupled and not verdict.declared:
            notice = "%r is coupled: %s. Each request will run alone and whole."
            if verdict.row_for_row:
                override = Option("independence", "independent")
                log.warning(
                    notice + " To batch it anyway, load it with %s.", self._model, verdict.reason, override
                )
            else:
                log.warning(notice, self._model, verdict.reason)
