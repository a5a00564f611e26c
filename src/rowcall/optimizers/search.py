"""The levels `exact` and `fast`: try each candidate, and keep the fastest that gives the right answers."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from rowcall import host
from rowcall.backends.kinds import TabularModel
from rowcall.errors import ModelError, Option
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, title_of, verdict_of
from rowcall.models.optimization_record import Record, Trial
from rowcall.models.with_options import WithOptions
from rowcall.models.wrapper import Wrapper
from rowcall.optimizers import store
from rowcall.optimizers.bounds import Bounds
from rowcall.optimizers.candidates import CANDIDATES
from rowcall.optimizers.candidates.candidate import Candidate
from rowcall.optimizers.candidates.draft import Draft, decodes_large_images
from rowcall.optimizers.check_rows import ENOUGH, check_rows, checked_method, example_rows
from rowcall.optimizers.child import trial_in_child
from rowcall.optimizers.graph.candidate import files_in
from rowcall.optimizers.network import FasterNetwork, network_of, with_network
from rowcall.optimizers.tabular_trial import tabular_trial
from rowcall.optimizers.trial import checked
from rowcall.tensors import Tensors
from rowcall.tensors.methods import DEFAULT

log = logging.getLogger("rowcall")

MARGIN = 1.1  # how many times as fast a candidate must be as the best before it
_TOO_FEW_ROWS = f"it must be checked on {ENOUGH} different real rows"


def fastest(model: Model, config: ModelConfig, data: Sequence[Tensors] = ()) -> Model:
    """The model at the config's level, from the store if it can be. `data` are rows of a job."""
    if _is_converted(network_of(model)):
        return model
    with searching(model, config, data) as search:
        found = search.stored() or search.winner(search.run())
    if (record := found.traits.optimization) is None:  # a tabular model, whose answers are the same
        return found
    # Warnings, since Python shows nothing less: `fast` states its difference, and so does a search in vain.
    say = log.info if record.kept and record.level == "exact" else log.warning
    say("%s: %s", title_of(model), record.summary)
    for trial in record.trials:
        say("  %s", str(trial))
    if any(trial.reason.startswith(_TOO_FEW_ROWS) for trial in record.trials):
        log.warning("  Give such rows with %s, or optimize the model on its data first.", Option("example"))
    host.release_memory()
    return found


def candidates_of(model: Model, level: str) -> dict[str, Candidate]:
    candidates = [*CANDIDATES]
    if decodes_large_images(model.methods[checked_method(model)]):
        candidates += map(Draft, [None, *CANDIDATES])
    return {c.name: c for c in candidates if c.level in ("exact", level) and c.applies(network_of(model))}


@contextmanager
def searching(model: Model, config: ModelConfig, data: Sequence[Tensors]) -> Iterator["Search"]:
    with tempfile.TemporaryDirectory(prefix="rowcall-", ignore_cleanup_errors=True) as folder:
        yield Search(model, config, data, Path(folder))


class Search:
    """The models that it opens outlive its `folder`."""

    def __init__(self, model: Model, config: ModelConfig, data: Sequence[Tensors], folder: Path) -> None:
        if isinstance(network_of(model), FasterNetwork) or _is_converted(network_of(model)):
            model = with_network(model, lambda faster: faster.wrapped)  # type: ignore[attr-defined]
        self.original, self._network, self._folder = model, network_of(model), folder
        self._level, self._workers = config.optimize, config.workers
        self._bounds = Bounds(config.min_cosine, config.min_agreement, config.max_difference)
        self._candidates = candidates_of(model, self._level)
        self._built_here: dict[str, Model] = {}
        # A coupled model's tensors need not have rows.
        self._coupled = verdict_of(self._network).coupled
        example = example_rows(model, None if self._coupled else config.example)
        source = " and ".join(["the example"] * bool(example) + ["the data"] * bool(data))
        self.rows = check_rows(model, [] if self._coupled else [*example, *data], source)

    def stored(self) -> Model | None:
        """What an earlier search kept, if it also passes on the user's present rows."""
        # Without enough rows, a result that was reached with them is the better one.
        for enough in dict.fromkeys([True, self.rows.count >= ENOUGH]):
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            if not (key := self._key(enough)) or not (record := store.read(key, folder)):
                continue
            if not record.kept:
                return self.winner(record)
            try:
                candidate = self._candidates[record.kept.candidate]
                model = self._open(candidate, folder, record)
                if self.rows.digest in ("", record.rows_digest):
                    return model
                forms = self.original.methods[self.rows.method], model.methods[self.rows.method]
                trial = checked(*forms, candidate, self.rows.given, self._bounds)
            except (KeyError, ModelError) as error:
                log.warning("the stored result does not load, so the candidates are tried again: %s", error)
                continue
            if trial.status == "passed":
                return model
            log.warning("the stored result fails on %s, since %s", self.rows.source, trial.reason)
        return None

    def run(self) -> Record:
        trials = _chosen([self._try(candidate) for candidate in self._candidates.values()])
        if isinstance(self._network, TabularModel):
            trial, faster = tabular_trial(self.original, self.rows.groups)
            trials, self._built_here = (trial,), {trial.candidate: faster} if faster else {}
        record = Record(
            level=self._level, checked_on=self.rows.source, rows_digest=self.rows.digest, trials=trials
        )
        # A crash may not happen again, and what was not tried costs nothing to find again.
        statuses = {trial.status for trial in trials}
        key = self._key(self.rows.count >= ENOUGH)
        if key and "failed" not in statuses and statuses - {"unavailable"}:
            store.write(key, record, self._folder / record.kept.candidate if record.kept else None)
        return record

    def winner(self, record: Record) -> Model:
        if record.kept:
            return self.open(record.kept.candidate, record)
        original = WithOptions(self.original)  # the user's own model is not changed
        original.traits = replace(original.traits, optimization=record)
        return original

    def open(self, name: str, record: Record | None = None) -> Model:
        """A candidate that `run` has built."""
        return self._built_here.get(name) or self._open(self._candidates[name], self._folder / name, record)

    def _open(self, candidate: Candidate, folder: Path, record: Record | None) -> Model:
        return with_network(
            self.original,
            lambda network: FasterNetwork(network, candidate, files_in(folder), record, self._workers),
        )

    def _try(self, candidate: Candidate) -> Trial:
        unavailable = partial(Trial, candidate=candidate.name, level=candidate.level, status="unavailable")
        if reason := candidate.unavailable(self._network) or candidate.cannot_build(self._network):
            return unavailable(reason=reason)
        if self._coupled:
            return unavailable(reason=f"the original is coupled: {verdict_of(self._network).reason}")
        if candidate.draft_images and self.rows.method == DEFAULT:
            return unavailable(reason="it must be checked on image files, and got tensors")
        if candidate.level == "fast" and self.rows.count < ENOUGH:
            return unavailable(reason=f"{_TOO_FEW_ROWS}, and got {self.rows.count}")
        log.info("%s: trying %s", title_of(self.original), candidate.name)
        return trial_in_child(
            self.original, candidate, self.rows, self._bounds, self._folder / candidate.name
        )

    def _key(self, enough_rows: bool) -> str | None:
        if self.original.fingerprint is None or not self._candidates:
            return None
        enough_rows = enough_rows or self._level == "exact"
        settings = self._level, astuple(self._bounds), [*self._candidates], enough_rows
        method = checked_method(self.original)
        natural = [] if method == DEFAULT else [self.original.methods[method].fingerprint]
        return store.key_of(self.original.fingerprint, self.original.traits.on_gpu, *settings, *natural)


def _is_converted(network: Model) -> bool:
    """Whether it is a tabular model that already runs on a kernel."""
    return isinstance(network, Wrapper) and isinstance(network.wrapped, TabularModel)


def _chosen(trials: Sequence[Trial]) -> tuple[Trial, ...]:
    best = None
    for trial in trials:
        if trial.status == "passed" and trial.gain >= MARGIN * (best.gain if best else 1):
            best = trial
    reason = f"it is not clearly faster than {best.candidate if best else 'the original'}"
    kept, slower = {"status": "kept"}, {"status": "slower", "reason": reason}
    return tuple(
        structs.replace(trial, **(kept if trial is best else slower)) if trial.status == "passed" else trial
        for trial in trials
    )
