"""Carries out the policy for every served model: it starts shadows and canaries, and keeps decisions."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.server.errors import HttpError
from rowcall.server.rollout import policy
from rowcall.server.rollout.canary import Canary
from rowcall.server.rollout.decisions_file import SharedDecisions
from rowcall.server.rollout.policy import Decisions, Figures, Hold, Loaded, Plan
from rowcall.server.rollout.settings import NO_SETTINGS, PromotionRule, RolloutSettings
from rowcall.server.rollout.shadow import Shadow
from rowcall.server.slot import Slot

log = logging.getLogger("rowcall")

_UNWRITTEN = "the decision cannot be written, so a restart would undo it"

Action = Literal["promote", "rollback"]


@dataclass(frozen=True)
class Trial:
    """What a canary or a shadow was started for. If any of it changes, what was counted no longer holds."""

    name: str
    version: str
    slots: tuple[Slot, Slot]  # the default's, and its own
    fingerprints: tuple[str | None, ...]
    rule: Any

    def is_current(self) -> bool:
        return tuple(slot.fingerprint for slot in self.slots) == self.fingerprints


@dataclass(frozen=True)
class Rollout:
    """One model's rollout at one moment."""

    settings: RolloutSettings
    decisions: Decisions
    plan: Plan
    versions: Mapping[str, Slot]  # those that are available
    last_figures: Mapping[str, Figures]  # of the held versions that are no longer mirrored
    canary: Canary | None
    shadows: Mapping[str, Shadow]
    trials: Mapping[Trial, Any]  # the same canary and shadows, by what they were started for

    @property
    def default(self) -> Slot | None:
        return self.versions.get(self.plan.default or "")

    @property
    def is_active(self) -> bool:
        return self.settings != NO_SETTINGS or bool(self.decisions)

    def figures(self, version: str) -> Figures | None:
        return self.shadows[version].figures if version in self.shadows else self.last_figures.get(version)


class Rollouts:
    """`by_name` is replaced whole, so reading needs no lock. The event loop's thread never takes the lock."""

    def __init__(self, path: Path | None, on_change: Callable[[str, Collection[str]], None]) -> None:
        self.by_name: dict[str, Rollout] = {}
        self.settings: Mapping[str, RolloutSettings] = {}
        #: Whether shadows keep a few rows on which the versions differ. Those are callers' data.
        self.keeps_rows = False
        self.path, self._file = path, SharedDecisions(path)
        self._on_change, self._lock = on_change, threading.Lock()
        self._decisions: dict[str, Decisions] = {}
        self._slots: dict[str, Mapping[str, Slot]] = {}
        self._closed = False

    def configure(self, settings: Mapping[str, RolloutSettings]) -> None:
        with self._lock:
            self._adopt()
            names = [n for n in {**self.settings, **settings} if settings.get(n) != self.settings.get(n)]
            edited = {name: self._after_edit(name, settings.get(name, NO_SETTINGS)) for name in names}
            self.settings = settings
            for name, decisions in edited.items():
                again = partial(policy.after_edit, settings.get(name, NO_SETTINGS), present=None)
                self._file.replace(name, decisions, again)
                self._decisions[name] = decisions
                self._apply(name)
        self.sync()

    def follow(self, slots: Mapping[str, Mapping[str, Slot]]) -> None:
        """These models now have these versions, from the oldest to the newest."""
        with self._lock:
            self._slots.update(slots)
            for name in slots:
                self._apply(name)
        self._save_soon()

    def refresh(self, name: str) -> None:
        """One of its versions has loaded, or has failed to."""
        with self._lock:
            self._apply(name)
        self._save_soon()

    def sync(self) -> None:
        """Take other replicas' decisions, and write those of this one that are not in the file yet."""
        with self._file.locked() if self._file.is_behind else nullcontext(), self._lock:
            self._adopt()
            if self._file.is_behind and not self._closed:
                self._file.save(self._decisions)

    def default_with(self, name: str, settings: RolloutSettings, versions: Iterable[str]) -> str | None:
        """The default that the model would have, with these settings and versions."""
        with self._lock:
            decisions, known = self._after_edit(name, settings), _digests(self._available(name))
        return policy.plan(settings, decisions, {v: known.get(v, "") for v in versions}).default

    def pinned(self, name: str, versions: Collection[str]) -> str | None:
        """The version that must answer, if it is among these."""
        wanted = self._decisions_of(name).default
        return wanted if wanted in versions else None

    def wanted_default(self, name: str, settings: RolloutSettings) -> str:
        """In words, for an error."""
        if (pinned := settings.default_version) is None:
            return "a version besides the shadow and the canary"
        with self._lock:
            decisions = self._after_edit(name, settings)
        if not decisions.chosen:
            return f"the default_version, {pinned},"
        return (
            f"version {decisions.default}, the default by {self.path} (delete that to go back to {pinned}),"
        )

    def check_files(
        self, name: str, version: str, digest: str, edited: Mapping[str, RolloutSettings] | None
    ) -> None:
        """Under `promote`, a version that has been the default may load only with the files that it had."""
        with self._lock:
            settings = (self.settings if edited is None else edited).get(name, NO_SETTINGS)
            files = self._after_edit(name, settings).files or {}
        if files.get(version, digest) != digest:
            raise ModelError(
                f"the files of version {version} were replaced, and under promote a new model needs a trial: "
                "restore them and put the new model in a higher version's folder, "
                "or start once without promote"
            )

    def check_writable(self) -> None:
        with self._deciding():
            if not self._file.save(self._decisions):
                raise InvalidInput(
                    f"a canary or promote keeps its decisions in {self.path}, which cannot be written: ",
                    *("name another file with ", Option("decisions")),
                )

    def act(self, name: str, action: Action) -> None:
        """Promote or roll back by hand. This writes a file, and may load a version."""
        change = policy.promoted if action == "promote" else policy.rolled_back
        while True:
            with self._deciding():
                settings, versions = self.settings.get(name, NO_SETTINGS), self._available(name)
                decisions = change(settings, self._decisions_of(name), _digests(versions))
                if (target := versions.get(decisions.default)) is None or target.description:
                    if not self._commit(name, decisions):
                        raise HttpError(409, f"{_UNWRITTEN}: edit default_version or canary instead")
                    return
            if error := target.load().exception():
                raise HttpError(409, f"version {target.version} did not load: ", error)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for rollout in self.by_name.values():
                for shadow in rollout.shadows.values():
                    shadow.stop()

    @contextmanager
    def _deciding(self) -> Iterator[None]:
        """No other replica decides meanwhile, and all that they have decided is known."""
        with self._file.locked(), self._lock:
            self._adopt()
            yield

    def _adopt(self) -> None:
        for name, decisions in self._file.news(self._decisions).items():
            self._decide(name, decisions)

    def _commit(self, name: str, decisions: Decisions) -> bool:
        """For a decision that holds only if it is written."""
        if written := self._file.save(self._decisions, {name: decisions}):
            self._decide(name, decisions)
        return written

    def _save_soon(self) -> None:
        if self._file.is_behind:
            self.sync()

    def _after_edit(self, name: str, settings: RolloutSettings) -> Decisions:
        """Another replica may have seen the edit first, or it was made while no server ran."""
        own, stored, pin = self._decisions.get(name), self._file.of(name), settings.default_version
        same = [each for each in (own, *stored) if each is not None and each.default_version == pin]
        decisions = next((each for each in (*same, own, *stored) if each is not None), None)
        if decisions is None:
            return Decisions(pin)
        rollout = self.by_name.get(name)
        pinned = None if decisions.default_version is None else str(decisions.default_version)
        present = rollout.plan.default if rollout else next(reversed(decisions.chosen), pinned)
        return policy.after_edit(settings, decisions, present)

    def _decisions_of(self, name: str) -> Decisions:
        return self._decisions.get(name, Decisions())

    def _available(self, name: str) -> dict[str, Slot]:
        return {version: slot for version, slot in self._slots.get(name, {}).items() if slot.available}

    def _running(self, trial: Trial) -> Any:
        """Its canary or its shadow, or None if it has ended or has yet to start."""
        rollout = self.by_name.get(trial.name)
        return rollout.trials.get(trial) if rollout else None

    def _judge_shadow(self, trial: Trial, shadow: Shadow) -> None:
        def is_candidate() -> bool:
            runs = not self._closed and self._running(trial) is shadow and trial.is_current()
            return runs and self.by_name[trial.name].plan.candidate == trial.version

        agrees, reason = policy.judge(trial.rule, shadow.figures, shadow.failure)
        with self._lock:
            if agrees is None or not is_candidate():
                return
        with self._deciding():
            if not is_candidate():  # another replica has decided first
                return
            promoted = self._decisions_of(trial.name).choosing(trial.version, f"promoted: {reason}")
            if not (agrees and self._commit(trial.name, promoted)):
                reason = f"{reason}, but {_UNWRITTEN}" if agrees else reason
                evidence = replace(shadow.figures, error=shadow.failure, differing_rows=())
                self._hold(trial, Hold("held", reason, evidence=evidence))

    def _withdraw_soon(self, trial: Trial, reason: str) -> None:
        """On the event loop's thread. The canary has stopped taking requests already."""

        def withdraw() -> None:
            with self._deciding():
                if self._running(trial) and trial.is_current():
                    self._hold(trial, Hold("withdrawn", reason))

        threading.Thread(target=withdraw, name="rowcall-withdraw").start()

    def _hold(self, trial: Trial, hold: Hold) -> None:
        """It holds at once. If it cannot be written, each poll tries again."""
        hold = replace(hold, files=trial.slots[1].digest)
        change = partial(Decisions.holding, version=trial.version, hold=hold)
        self._file.owe(trial.name, change)
        decisions = change(self._decisions_of(trial.name))
        self._file.save(self._decisions | {trial.name: decisions})
        self._decide(trial.name, decisions)

    def _decide(self, name: str, decisions: Decisions) -> None:
        for version, hold in decisions.held.items() - self._decisions_of(name).held.items():
            log.warning("%s: version %s is %s: %s", name, version, hold.state, hold.reason)
        self._decisions[name] = decisions
        self._apply(name)

    def _apply(self, name: str) -> None:
        """Give each version its role. A canary or a shadow whose trial is still the same goes on."""
        if self._closed:
            return
        by_name, old = dict(self.by_name), self.by_name.get(name)
        if versions := self._available(name):
            by_name[name] = self._rollout(name, versions, old)
        else:
            by_name.pop(name, None)
        self.by_name = by_name
        for trial, ended in old.trials.items() if old else ():
            if isinstance(ended, Shadow) and not self._running(trial):
                ended.stop()
        self._on_change(name, old.versions if old else ())

    def _plan(self, name: str, versions: Mapping[str, Slot], present: str | None) -> Plan:
        """Beside a default that has loaded, a version gets a role only once it has loaded too."""
        settings, decisions = self.settings.get(name, NO_SETTINGS), self._decisions_of(name)
        plan = policy.plan(settings, decisions, _digests(versions), present)
        tried = {version: slot for version, slot in versions.items() if slot.description}
        untried = [versions[version] for version in plan.in_use - tried.keys()]
        if untried and (present in tried or plan.default in tried):
            for slot in untried:
                slot.load()
            if (meanwhile := policy.plan(settings, decisions, _digests(tried), present)).default:
                return meanwhile
        return Plan(plan.default, None, frozenset(), None, plan.held) if untried else plan

    def _rollout(self, name: str, versions: dict[str, Slot], old: Rollout | None) -> Rollout:
        settings, decisions = self.settings.get(name, NO_SETTINGS), self._decisions_of(name)
        plan = self._plan(name, versions, old.plan.default if old else None)
        if plan.default is None:
            return Rollout(settings, decisions, plan, versions, {}, None, {}, {})
        default, canary, shadows, trials = versions[plan.default], None, {}, {}
        if settings.promote and default.digest and plan.default not in (decisions.files or {}):
            change = partial(Decisions.with_files, version=plan.default, digest=default.digest)
            self._decisions[name] = decisions = change(decisions)
            self._file.owe(name, change)

        def trial_of(version: str, rule: object) -> Trial:
            pair = default, versions[version]
            return Trial(name, version, pair, tuple(slot.fingerprint for slot in pair), rule)

        if plan.canary:
            trial = trial_of(plan.canary, settings.canary)
            canary = trials[trial] = self._running(trial) or Canary(
                *trial.slots, trial.rule, partial(self._withdraw_soon, trial)
            )
        for version in plan.shadows:
            trial = trial_of(version, settings.promote or PromotionRule())
            shadows[version] = trials[trial] = self._running(trial) or Shadow(
                *trial.slots, trial.rule, lambda: self.keeps_rows, partial(self._judge_shadow, trial)
            )
        kept = {v: own for v, hold in plan.held.items() if (own := (old and old.figures(v)) or hold.evidence)}
        rollout = Rollout(settings, decisions, plan, versions, kept, canary, shadows, trials)
        if rollout.is_active and old and old.plan.default not in (None, plan.default):
            reason = decisions.chosen.get(plan.default, "by default_version")
            log.info("%s: version %s is now the default (%s)", name, plan.default, reason)
        return rollout


def _digests(versions: Mapping[str, Slot]) -> Loaded:
    return {version: slot.digest for version, slot in versions.items()}
