"""Carries out the policy for every served model: it starts shadows and canaries, and keeps decisions."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rowcall.errors import InvalidInput, ModelError
from rowcall.server.endpoint import Endpoint
from rowcall.server.errors import HttpError
from rowcall.server.rollout import decisions_file, policy
from rowcall.server.rollout.canary import Canary
from rowcall.server.rollout.policy import Decisions, Figures, Hold, Loaded, Plan
from rowcall.server.rollout.settings import NO_SETTINGS, PromotionRule, RolloutSettings
from rowcall.server.rollout.shadow import Shadow

log = logging.getLogger("rowcall")

_UNWRITTEN = "the decision cannot be written, so a restart would undo it"

Action = Literal["promote", "rollback"]
#: Each model's versions that have loaded, from the oldest to the newest.
Versions = Mapping[str, Mapping[str, Endpoint]]


@dataclass(frozen=True)
class Trial:
    """What a canary or a shadow was started for. If any of it changes, what was counted no longer holds."""

    name: str
    version: str
    endpoints: tuple[Endpoint, Endpoint]  # the default's, and its own
    fingerprints: tuple[str | None, ...]
    rule: Any

    def is_current(self) -> bool:
        return _fingerprints(*self.endpoints) == self.fingerprints


@dataclass(frozen=True)
class Rollout:
    """One model's rollout at one moment."""

    settings: RolloutSettings
    decisions: Decisions
    plan: Plan
    versions: Mapping[str, Endpoint]
    canary: Canary | None
    shadows: Mapping[str, Shadow]
    last_figures: Mapping[str, Figures]  # of the held versions that are no longer mirrored

    @property
    def default(self) -> Endpoint | None:
        return self.versions.get(self.plan.default or "")

    @property
    def is_active(self) -> bool:
        return self.settings != NO_SETTINGS or bool(self.decisions)

    def figures(self, version: str) -> Figures | None:
        return self.shadows[version].figures if version in self.shadows else self.last_figures.get(version)


class Rollouts:
    """`by_name` is replaced whole, so reading needs no lock. The event loop's thread never takes the lock."""

    def __init__(self, config_file: Path | None, on_change: Callable[[], None]) -> None:
        self.by_name: dict[str, Rollout] = {}
        #: Whether shadows keep a few rows on which the versions differ. Those are callers' data.
        self.keeps_rows = False
        self._on_change, self._lock = on_change, threading.Lock()
        self._path = config_file and decisions_file.path_beside(config_file)
        self._saved = decisions_file.read(self._path) if self._path else {}
        self._decisions = dict(self._saved)
        self.settings: Mapping[str, RolloutSettings] = {}
        self._versions: Versions = {}
        self._digests: Mapping[tuple[str, str], str] = {}
        self._canaries: dict[Trial, Canary] = {}
        self._shadows: dict[Trial, Shadow] = {}
        self._closed = False

    def configure(self, settings: Mapping[str, RolloutSettings]) -> None:
        with self._lock:
            before = self._decisions
            edited = {name: self._after_edit(name, settings) for name in (*before, *settings)}
            self.settings, self._decisions = settings, {name: each for name, each in edited.items() if each}
            if self._decisions != before:
                self._save(self._decisions)
            self._apply()

    def has_default(
        self, name: str, settings: Mapping[str, RolloutSettings], versions: Iterable[str]
    ) -> bool:
        """Whether the model would have one, with these settings and versions."""
        with self._lock:
            decisions, known = self._after_edit(name, settings), _loaded(self._versions.get(name, {}))
        loaded = {version: known.get(version) for version in versions}
        return policy.plan(settings[name], decisions, loaded).default is not None

    def wanted_default(self, name: str, settings: Mapping[str, RolloutSettings]) -> str:
        """In words, for an error."""
        if (pinned := settings[name].default_version) is None:
            return "a version besides the shadow and the canary"
        with self._lock:
            decisions = self._after_edit(name, settings)
        if not decisions.chosen:
            return f"the default_version, {pinned},"
        return (
            f"version {decisions.default}, the default by {self._path} (delete that to go back to {pinned}),"
        )

    def check_files(
        self, name: str, version: str, digest: str, settings: Mapping[str, RolloutSettings]
    ) -> None:
        """Under `promote`, a version that has been the default may load only with the files that it had."""
        with self._lock:
            files = self._after_edit(name, settings).files or {}
        if files.get(version, digest) != digest:
            raise ModelError(
                f"the files of version {version} were replaced, and under promote a new model needs a trial: "
                "restore them and put the new model in a higher version's folder, "
                "or start once without promote"
            )

    def check_saved(self) -> None:
        if self._decisions != self._saved and any(each.promote for each in self.settings.values()):
            raise InvalidInput(
                f"promote keeps its decisions in {self._path}, which cannot be written: "
                "put the config in a folder that can"
            )

    def follow(self, versions: Versions, digests: Mapping[tuple[str, str], str]) -> None:
        """Call it whenever a version is loaded, swapped or dropped. `digests` are of the versions' files."""
        with self._lock:
            self._versions, self._digests = versions, digests
            self._apply()

    def act(self, name: str, action: Action) -> None:
        """Promote or roll back by hand. This writes a file."""
        with self._lock:
            settings, loaded = self.settings.get(name, NO_SETTINGS), _loaded(self._versions.get(name, {}))
            change = policy.promoted if action == "promote" else policy.rolled_back
            decisions = change(settings, self._decisions_of(name), loaded)
            if not self._save(self._decisions | {name: decisions}):
                raise HttpError(409, f"{_UNWRITTEN}: edit default_version or canary instead")
            self._decide(name, decisions)

    def close(self) -> None:
        with self._lock:
            for shadow in self._shadows.values():
                shadow.stop()
            self._shadows, self._closed = {}, True

    def _after_edit(self, name: str, settings: Mapping[str, RolloutSettings]) -> Decisions:
        decisions = self._decisions_of(name)
        rollout = self.by_name.get(name)  # there is none yet if it was edited while no server ran
        pinned = None if decisions.default_version is None else str(decisions.default_version)
        present = rollout.plan.default if rollout else next(reversed(decisions.chosen), pinned)
        return policy.after_edit(settings.get(name, NO_SETTINGS), decisions, present)

    def _decisions_of(self, name: str) -> Decisions:
        return self._decisions.get(name, Decisions(self.settings.get(name, NO_SETTINGS).default_version))

    def _judge_shadow(self, trial: Trial, shadow: Shadow) -> None:
        with self._lock:
            if self._shadows.get(trial) is not shadow or not trial.is_current():
                return
            rollout = self.by_name[trial.name]
            if rollout.plan.candidate != trial.version:
                return
            agrees, reason = policy.judge(trial.rule, shadow.figures, shadow.failure)
            if agrees:
                decisions = rollout.decisions.choosing(trial.version, f"promoted: {reason}")
                if self._save(self._decisions | {trial.name: decisions}):
                    self._decide(trial.name, decisions)
                else:
                    self._hold(trial, "held", f"{reason}, but {_UNWRITTEN}")
            elif agrees is not None:
                self._hold(trial, "held", reason)

    def _withdraw_soon(self, trial: Trial, reason: str) -> None:
        """On the event loop's thread. The canary has stopped taking requests already."""

        def withdraw() -> None:
            with self._lock:
                if trial in self._canaries and trial.is_current():
                    self._hold(trial, "withdrawn", reason)

        threading.Thread(target=withdraw, name="rowcall-withdraw").start()

    def _hold(self, trial: Trial, state: Literal["held", "withdrawn"], reason: str) -> None:
        hold = Hold(state, reason, trial.endpoints[1].engine.current().model.fingerprint)
        decisions = self._decisions_of(trial.name).holding(trial.version, hold)
        self._save(self._decisions | {trial.name: decisions})  # at worst, a restart tries the version again
        self._decide(trial.name, decisions)

    def _decide(self, name: str, decisions: Decisions) -> None:
        for version, hold in decisions.held.items() - self._decisions_of(name).held.items():
            log.warning("%s: version %s is %s: %s", name, version, hold.state, hold.reason)
        self._decisions = self._decisions | {name: decisions}
        self._apply()

    def _save(self, decisions: dict[str, Decisions]) -> bool:
        assert self._path is not None  # only rowcall.toml starts a rollout
        try:
            decisions_file.write(self._path, decisions)
        except OSError as error:
            log.error("cannot write %s, which keeps the rollouts' decisions: %s", self._path, error.strerror)
            return False
        self._saved = decisions
        return True

    def _apply(self) -> None:
        """Give every version its role. A canary or a shadow whose trial is still the same goes on."""
        if self._closed:
            return
        canaries: dict[Trial, Canary] = {}
        shadows: dict[Trial, Shadow] = {}
        by_name = {name: self._rollout(name, canaries, shadows) for name in self._versions}
        for trial in self._shadows.keys() - shadows.keys():
            self._shadows[trial].stop()
        self.by_name, self._canaries, self._shadows = by_name, canaries, shadows
        self._on_change()

    def _rollout(self, name: str, canaries: dict[Trial, Canary], shadows: dict[Trial, Shadow]) -> Rollout:
        settings, decisions = self.settings.get(name, NO_SETTINGS), self._decisions_of(name)
        versions, old = self._versions[name], self.by_name.get(name)
        plan = policy.plan(settings, decisions, _loaded(versions), old.plan.default if old else None)
        if plan.default is None:
            return Rollout(settings, decisions, plan, versions, None, {}, {})
        digest = self._digests.get((name, plan.default))
        if settings.promote and digest and (decisions.files or {}).get(plan.default) != digest:
            decisions = decisions.with_files(plan.default, digest)
            self._decisions = self._decisions | {name: decisions}
            self._save(self._decisions)
        default, canary, own_shadows = versions[plan.default], None, {}

        def trial_of(version: str, rule: object) -> Trial:
            pair = default, versions[version]
            return Trial(name, version, pair, _fingerprints(*pair), rule)

        if plan.canary:
            trial = trial_of(plan.canary, settings.canary)
            canary = canaries[trial] = self._canaries.get(trial) or Canary(
                *trial.endpoints, trial.rule, partial(self._withdraw_soon, trial)
            )
        for version in plan.shadows:
            trial = trial_of(version, settings.promote or PromotionRule())
            own_shadows[version] = shadows[trial] = self._shadows.get(trial) or Shadow(
                *trial.endpoints, trial.rule, lambda: self.keeps_rows, partial(self._judge_shadow, trial)
            )
        kept = {
            v: figures for v in plan.held if old and old.default is default and (figures := old.figures(v))
        }
        rollout = Rollout(settings, decisions, plan, versions, canary, own_shadows, kept)
        if rollout.is_active and old and old.plan.default not in (None, plan.default):
            reason = decisions.chosen.get(plan.default, "as rowcall.toml says")
            log.info("%s: version %s is now the default (%s)", name, plan.default, reason)
        return rollout


def _loaded(versions: Mapping[str, Endpoint]) -> Loaded:
    return {version: endpoint.engine.current().model.fingerprint for version, endpoint in versions.items()}


def _fingerprints(*endpoints: Endpoint) -> tuple[str | None, ...]:
    return tuple(endpoint.engine.current().fingerprint for endpoint in endpoints)
