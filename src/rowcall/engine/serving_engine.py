"""The engine as the server sees it. The server uses nothing else of this package but `Request`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec

from rowcall.engine.answers import AnswerRule, answer_rules, pin_of
from rowcall.engine.deadlines import timed_out
from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.options import INLINE_BUDGET, MAX_QUEUED_BYTES, SERVING
from rowcall.engine.pools.pool import Pool
from rowcall.engine.relay import MAX_SUCCESSORS
from rowcall.engine.request import Done, Request
from rowcall.engine.stats import Counters, Stats
from rowcall.loading import Owned
from rowcall.models.config import ModelConfig
from rowcall.models.description import Description, describe
from rowcall.models.model import Model
from rowcall.models.row_axis import RowAxis
from rowcall.models.traits import Traits
from rowcall.models.verdict import Verdict
from rowcall.tensors import Signature, Tensors
from rowcall.tensors.explanations import Explanations
from rowcall.tensors.methods import DEFAULT, EXPLAIN, Signatures

__all__ = [
    "INLINE_BUDGET",
    "MAX_QUEUED_BYTES",
    "MAX_SUCCESSORS",
    "Counters",
    "Request",
    "ServingEngine",
    "Stats",
    "VersionHandle",
    "timed_out",
]

_LONE_BUDGET = 0.0001  # seconds; a request this short runs at once, because batching it would save less


class VersionHandle(msgspec.Struct, frozen=True, eq=False):
    """One method of a loaded model. A request holds it until its reply, so a swap cannot mix two models."""

    name: str
    version: str
    model: Model
    signature: Signature
    #: The methods that a request can pick by its inputs.
    choices: Signatures
    #: Identifies this model to remote callers. A proxy does not report its upstream model's fingerprint.
    fingerprint: str | None
    #: Whether, in the last batch, a row took less time to compute than a request takes to handle.
    cheap_rows: bool
    #: The fields of a record that pass through.
    keep: Sequence[str]
    #: None until `ServingEngine.add_explain`.
    explanations: Explanations | None
    _rule: AnswerRule | None
    _dispatcher: Dispatcher
    _pool: Pool
    _others: Mapping[str, "VersionHandle"]

    def method(self, name: str) -> "VersionHandle":
        return self if name == DEFAULT else self._others[name]

    @property
    def methods(self) -> dict[str, "VersionHandle"]:
        return {name: self.method(name) for name in self.model.methods}

    @property
    def method_name(self) -> str:
        return self._pool.version.method

    @property
    def classes(self) -> Sequence[object] | None:
        return self.model.classes

    @property
    def verdict(self) -> Verdict:
        return self._pool.version.independence.verdict

    @property
    def row_axis(self) -> RowAxis:
        return self._pool.version.row_axis

    @property
    def traits(self) -> Traits:
        return self.model.traits

    def describe(self) -> Description:
        pairs = [(each, self.method(each.name)) for each in describe(self.model).methods]
        return Description(
            tuple(replace(m, signature=own.signature, verdict=own.verdict) for m, own in pairs)
        )

    def submit(
        self,
        inputs: Tensors,
        outputs: Iterable[str] | None,
        done: Done,
        timeout: float | None,
        config: str,
        explains: bool = False,
    ) -> Request | None:
        """Check the inputs and queue them. `done` is called once, on any thread, maybe before this returns.

        None means that a swap has retired this version. Then, or if this raises, `done` is not called.
        """
        if self._rule:
            outputs, done = None, self._rule.before(done, outputs)
        # An explanation never runs on the event loop, where predictions would wait for it.
        pool, budget = (self._pool.others[EXPLAIN], 0.0) if explains else (self._pool, _LONE_BUDGET)
        return self._dispatcher.offer_to(
            pool, inputs, outputs, done, timeout, inline_budget=budget, config=config
        )

    def run_row(self, inputs: Tensors) -> Tensors | None:
        """Every output for a lone short row, computed on this thread. None if it must be submitted."""
        outputs = self._pool.run_row(inputs, False)
        return self._rule.apply(outputs) if outputs and self._rule else outputs

    def submit_joined(
        self,
        inputs: Tensors,
        outputs: Iterable[str] | None,
        done: Done,
        timeout: float | None,
        budget: float = INLINE_BUDGET,
    ) -> Request | None:
        """Queue several callers' rows as one request. If that gives None or fails, submit each alone.

        It may run on this thread, if that takes no more than `budget` seconds.
        """
        if self._rule:
            outputs, done = None, self._rule.before(done, outputs)
        return self._dispatcher.offer_joined(self._pool, inputs, outputs, done, timeout, budget)


class ServingEngine:
    """Owns the models that it is given, and closes each when it has been replaced."""

    def __init__(
        self, name: str, version: str, model: Model, config: ModelConfig, counters: Counters | None = None
    ) -> None:
        self._name, self._version, self._config = name, version, config
        self._check_suits(model)
        self._dispatcher = Dispatcher(Owned(model), config, SERVING, counters)
        #: Starts the submitted requests. Calling it once after many lets them form one batch.
        self.dispatch = self._dispatcher.dispatch
        #: Counts the rows and the requests of a joined request that was answered.
        self.count_joined = self._dispatcher.counters.accepted
        #: For a proxy, whose remote model may be replaced.
        self.follow, self.on_invalid_input = self._dispatcher.follow, self._dispatcher.on_invalid_input
        self.stats, self.close = self._dispatcher.stats, self._dispatcher.close
        self._new_handle()

    def current(self) -> VersionHandle:
        """The handle of the default method, which leads to the others."""
        pool, (known, handle) = self._dispatcher.pool, self._current
        if pool is known and handle.cheap_rows is pool.version.cheap_rows:
            return handle
        return self._new_handle()

    def swap(self, model: Model) -> None:
        self._check_suits(model)
        self._dispatcher.swap(Owned(model))
        self._new_handle()  # the old one would keep its model in memory

    def add_explain(self) -> None:
        """Let the current version explain, or say why it cannot. This may take seconds."""
        self._dispatcher.explain_pool()
        self._new_handle()

    @property
    def ready(self) -> bool:
        """False while every worker process is hanging or being replaced."""
        return self._dispatcher.ready

    @property
    def waiting_rows(self) -> int:
        return sum(pool.waiting_rows for pool in self._dispatcher.pool.with_others())

    @property
    def is_busy(self) -> bool:
        return self._dispatcher.is_busy

    def _check_suits(self, model: Model) -> None:
        """A model that does not suit the options is closed, and never served."""
        try:
            answer_rules(model, self._config)
        except BaseException:
            model.close()
            raise

    def _new_handle(self) -> VersionHandle:
        pool = self._dispatcher.pool
        handle = self._handle_of(pool, answer_rules(pool.version.model, self._config))
        self._current = pool, handle
        return handle

    def _handle_of(self, pool: Pool, rules: Mapping[str, AnswerRule]) -> VersionHandle:
        v, others = pool.version, {name: self._handle_of(other, rules) for name, other in pool.others.items()}
        rule, pin, keep = rules.get(v.method), pin_of(v.pin, self._config), self._config.keep or ()
        why = pool.others[EXPLAIN].version.explanations if EXPLAIN in others else None
        why = rule.explanations(why) if rule and why else why
        facts = v.model, (rule or v).signature, v.choices, pin, v.cheap_rows, keep, why, rule
        return VersionHandle(self._name, self._version, *facts, self._dispatcher, pool, others)
