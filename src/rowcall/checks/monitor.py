"""The owner of a running model's verdict on its rows, and of all that is still being learned about it."""

import logging
import math
import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from time import monotonic

import numpy as np

from rowcall.checks.budget import SHARE, AuditBudget
from rowcall.checks.closeness import batch_tolerance
from rowcall.checks.kinds import Kind, Kinds, checks_needed, input_kinds, output_kinds
from rowcall.checks.neighbours import Run
from rowcall.checks.probe import SHAPE_VARIES
from rowcall.checks.real_rows import RealRowProbe
from rowcall.checks.recheck import Finding, parts_of, recheck_batch, recheck_request, recheck_row
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.memo import Memo
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, set_verdict, verdict_of
from rowcall.models.traits import uncounted
from rowcall.models.verdict import UNDECIDED, Verdict
from rowcall.tensors import Rows, Tensors, misaligned, row_count, row_shapes, take_rows

log = logging.getLogger("rowcall")

_PROBED_ROWS = 8  # the largest batch of the first probe
_EACH_SIZE = 128  # up to here each new batch size is checked, and above it those a quarter larger
_FIRST_SAMPLE = 32  # rows of a large request, however slow the model is
_SLOW = 1.0  # seconds for those rows, from which no larger sample is tried
_DOUBTS, _AMONG = 3, 100  # so many doubtful audits of the cache, among the last so many, are a mismatch


class RowsCoupled(ModelError):
    """Ends a request whose rows were regrouped by rowcall itself, once the model turns out to be coupled."""


class IndependenceMonitor:
    """`independent` and `coupled` are both False while the verdict is undecided.

    An independent verdict covers only the kinds of batch on which it was checked. Each new kind is checked
    before its answers are used, and a sample is audited afterwards. Two workers may check the same kind at
    once. Only a change of the verdict takes a lock, and a coupled verdict is final.
    """

    verdict: Verdict
    independent: bool
    coupled: bool

    def __init__(self, model: Model, config: ModelConfig, on_revoked: Callable[[], None]) -> None:
        self._model, self._config, self._on_revoked = model, config, on_revoked
        tolerance = batch_tolerance(model.traits)
        self._real_rows, self._changing = RealRowProbe(tolerance), threading.Lock()
        #: Why an earlier verdict or answer no longer holds. After a failed audit, nothing is cached.
        self.revoked: str | None = None
        self.failed_audit = False
        self._tolerance = tolerance.no_finer_than(2) if model.traits.on_gpu else tolerance  # for TF32
        self._checked_kinds: set[Kind] = set()
        self._checks: Counter[Kind] = Counter()
        self._checked_rows = _PROBED_ROWS
        self._checked_request_rows: float = _PROBED_ROWS  # infinite once the limit on a batch was reached
        self._output_shapes = Memo[Hashable, Hashable](1024)  # by input shapes
        shapes = [spec.shape for spec in model.signature.outputs]
        self._shapes_may_vary = model.traits.loose_shapes or any(s is None or None in s[1:] for s in shapes)
        self._rounding = 1e-7 if model.traits.trusted_io else 0.0  # a label hides its scores' rounding
        self._batch_budget, self._hit_budget = AuditBudget(), AuditBudget()
        self._hits, self._hits_earned_at, self._doubts = 0, monotonic(), deque[bool](maxlen=_AMONG)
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

    @uncounted()
    def probe(self, run: Run, inputs: Tensors, config: str = "") -> None:
        if self.coupled:  # all that is left to learn is whether it is random
            with suppress(InvalidInput, ModelError):  # the request meets the same failure when it runs
                self.verdict = self._real_rows.repeat(run, inputs) or self.verdict
        elif (verdict := self._real_rows.examine(run, inputs, config)) is UNDECIDED:
            return
        elif self.independent and verdict.coupled and not verdict.random:
            # Answers have been given by now, so rounding and ties must be ruled out first.
            rows = self._real_rows.last_rows(inputs, config)
            with suppress(InvalidInput, ModelError):
                alone = np.arange(row_count(rows))[:, None]
                self._note(recheck_batch(run, rows, run(rows), list(alone), self._tolerance))
        else:
            self._change_to(verdict)

    def is_new_request(self, inputs: Tensors, rows: int) -> bool:
        """Whether a request must be checked before it is answered in parts, or from the cache."""
        if not self._checking or rows < 2:
            return False
        if _is_larger(rows, self._checked_request_rows):
            return True
        return not self._checked_kinds.issuperset(input_kinds(inputs, witnesses=False))

    @uncounted()
    def check_request(self, run: Run, request: Rows, most: int, target_seconds: float) -> None:
        """Run a new kind of request whole and in parts: as much of it as a batch's rows and time allow."""
        inputs, rows = request.tensors, request.count
        witnesses = [row for pair in self._new(input_kinds(inputs)).values() for row in pair]
        most = max(_PROBED_ROWS, min(most, self._config.max_batch or most))
        wanted = min(rows, most if _is_larger(rows, self._checked_request_rows) else _PROBED_ROWS)
        count, before = min(wanted, _FIRST_SAMPLE), 0.0
        # A bad row fails its request later, and proves nothing here.
        with suppress(InvalidInput, ModelError):
            while True:
                spread = np.linspace(0, rows - 1, count).astype(int).tolist()
                chosen = [*dict.fromkeys(witnesses + spread)][: max(count, min(most, 64))]
                sample = take_rows(inputs, sorted(chosen))
                outputs, seconds = _timed(run, sample)
                if count < wanted and target_seconds < seconds - before < _SLOW:  # it may have been a pause
                    seconds = min(seconds, _timed(run, sample)[1])
                # A fixed delay is no cost of the rows, so the second sample is larger in any case.
                growth = min(16, 2 * target_seconds / max(seconds - before, 1e-6))
                growth = max(growth, 4) if not before and seconds < _SLOW else growth
                if count >= wanted or growth < 2:
                    break
                count, before = min(wanted, int(count * growth)), seconds
            if self._checking and self._check(run, sample, outputs):
                checked = math.inf if count < wanted or count == most else count
                self._checked_request_rows = max(self._checked_request_rows, checked)

    def after_run(self, run: Run, inputs: Tensors, outputs: Tensors, rows: int, seconds: float) -> None:
        """For a batch that is not one caller's whole request: check it if it is new, or audit it if due."""
        if not self._checking or rows < 2:
            return
        kinds = self._kinds(inputs, outputs, witnesses=False)
        if _is_larger(rows, self._checked_rows) or not self._checked_kinds.issuperset(kinds):
            self._check(run, inputs, outputs)
        elif self._batch_budget.allows(seconds, least_cost=2 * seconds / rows):
            self._audit_batch(run, inputs, outputs)

    def wants_audit(self, hits: int) -> bool:
        """Count hits of the cache, and say whether one of them should run again.

        Hits take none of the model's time. So at most one in a hundred does, for a share of the elapsed time.
        """
        if not self._checking and (self.independent or self._model.traits.trusted_io):
            return False
        self._hits += hits
        if self._hits < 1 / SHARE:
            return False
        before, self._hits_earned_at = self._hits_earned_at, monotonic()
        if due := self._hit_budget.allows(self._hits_earned_at - before):
            self._hits = 0
        return due

    @uncounted()
    def audit_hit(self, run: Run, inputs: Tensors, cached: Tensors) -> None:
        """`inputs` are one row of an independent model, or any other model's whole request."""
        began = monotonic()
        with suppress(InvalidInput, ModelError):
            if self.independent:
                finding = recheck_row(run, inputs, cached, self._tolerance, self._rounding)
            else:
                finding = recheck_request(run, inputs, cached, self._tolerance)
            self._doubts.append(finding.doubt is not None)
            self._note(Finding(finding.doubt) if sum(self._doubts) >= _DOUBTS else finding, audit=True)
        self._hit_budget.spent(monotonic() - began)

    def check_outputs(self, inputs: Tensors, outputs: Tensors, config: str) -> None:
        """For every run: the outputs have a row for each row, and a shape that the inputs' shape decides."""
        # A graph's free axis need not count rows, so there the probe decides. In a signature that someone
        # wrote or that an example showed, it does.
        trusted = self._model.traits.trusted_io
        if not self.verdict.row_for_row or (
            trusted and (self.verdict.by_construction or not self.independent)
        ):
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
            shapes = row_shapes(outputs)
            if self._output_shapes.first((row_shapes(inputs), config), shapes) != shapes:
                self._note(Finding(SHAPE_VARIES))

    def revoke(self, reason: str, *, failed_audit: bool) -> None:
        """A check or an audit has found a mismatch, here or in an earlier process with the same cache."""
        if failed_audit and not self.failed_audit:
            self.failed_audit, self.revoked = True, reason
            if not self.independent:
                self._on_revoked()
            if self._config.cache is not None:
                log.warning("%r is no longer cached: %s.", self._model, reason)
        self._real_rows.repeatable = False  # it may be random, which the next request will show
        self._change_to(Verdict("coupled", reason, row_for_row=self.verdict.row_for_row))

    def error(self) -> RowsCoupled:
        return RowsCoupled(
            f"{self._model!r} turned out to be coupled: {self.verdict.reason}. The rows that it answered "
            "before are in doubt. To run each row alone, give ",
            Option("independence", "coupled"),
        )

    def _kinds(self, inputs: Tensors, outputs: Tensors, *, witnesses: bool = True) -> Kinds:
        kinds = input_kinds(inputs, witnesses=witnesses)
        return kinds | output_kinds(outputs) if self._shapes_may_vary else kinds

    def _new(self, kinds: Kinds) -> Kinds:
        return {kind: rows for kind, rows in kinds.items() if kind not in self._checked_kinds}

    @uncounted()
    def _check(self, run: Run, inputs: Tensors, outputs: Tensors) -> bool:
        """Whether the batch passed. After a doubt it has not, so the next such batch is checked too."""
        count, new = row_count(inputs), self._new(self._kinds(inputs, outputs))
        parts = parts_of(count, new.values(), halves=count > self._checked_rows or not new)
        finding = recheck_batch(run, inputs, outputs, parts, self._tolerance)
        self._note(finding)
        if finding.mismatch or finding.doubt:
            return False
        self._checks.update(new.keys())
        self._checked_kinds.update(kind for kind in new if self._checks[kind] >= checks_needed(kind))
        self._checked_rows = max(self._checked_rows, count)
        return True

    @uncounted()
    def _audit_batch(self, run: Run, inputs: Tensors, outputs: Tensors) -> None:
        began, rows = monotonic(), row_count(inputs)
        witnesses = [row for row, _ in self._kinds(inputs, outputs).values()]
        parts = [np.array([row]) for row in {random.randrange(rows), random.choice(witnesses or [0])}]
        self._note(recheck_batch(run, inputs, outputs, parts, self._tolerance), audit=True)
        self._batch_budget.spent(monotonic() - began)

    def _note(self, finding: Finding, *, audit: bool = False) -> None:
        self._rounding = max(self._rounding, finding.rounding)
        if finding.mismatch:
            self.revoke(finding.mismatch, failed_audit=audit)

    def _change_to(self, verdict: Verdict) -> None:
        with self._changing:
            if self.coupled:
                return
            if self.independent and verdict.coupled:
                self.revoked = self.revoked or verdict.reason
                self._on_revoked()
            with suppress(AttributeError):  # the user's class may have a read-only property
                set_verdict(self._model, verdict)  # before any worker can answer by it
            self._adopt(verdict)

    def _adopt(self, verdict: Verdict) -> None:
        self.verdict, self.independent, self.coupled = verdict, verdict.independent, verdict.coupled
        self._checking = self.independent and not (verdict.declared or verdict.by_construction)
        if self.coupled and not verdict.declared:
            notice = "%r is coupled: %s. Each request will run alone and whole."
            if verdict.row_for_row:
                override = Option("independence", "independent")
                log.warning(
                    notice + " To batch it anyway, load it with %s.", self._model, verdict.reason, override
                )
            else:
                log.warning(notice, self._model, verdict.reason)


def _timed(run: Run, inputs: Tensors) -> tuple[Tensors, float]:
    began = monotonic()
    return run(inputs), monotonic() - began


def _is_larger(rows: int, checked: float) -> bool:
    return rows > (checked if checked < _EACH_SIZE else 1.25 * checked)
