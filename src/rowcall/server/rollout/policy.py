"""The rules of a rollout. Values go in and decisions come out, with no I/O, lock or clock."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from rowcall.server.errors import HttpError
from rowcall.server.rollout.settings import PromotionRule, RolloutSettings

V = TypeVar("V")

#: The available versions, from the oldest to the newest. Each has its files' digest, if that is known.
Loaded = Mapping[str, str]

_MAX_CHOSEN = 20
_EVIDENCE = 14  # the log of a likelihood ratio, which chance passes about once in a million times
_ASSUMED_REQUESTS = 20  # without a failure, for a default that the canary leaves no requests
_CLASS_ODDS = 100  # against holding a sound version for the bad luck of one of its classes
_ROWS_A_CLASS = 10  # with fewer on average, the answers are free texts or counts, and many come only once


class Hold(msgspec.Struct, frozen=True):
    """Why a version gets no requests. With a digest of its `files`, that ends when they are replaced."""

    state: Literal["held", "withdrawn"]
    reason: str
    fingerprint: str | None = None  # a field of the format that decides nothing
    files: str | msgspec.UnsetType = msgspec.UNSET
    evidence: "Figures | msgspec.UnsetType" = msgspec.UNSET  # it is written, so it has no caller's data


class Decisions(msgspec.Struct, frozen=True):
    """What was decided for one model since rowcall.toml gave it this `default_version`."""

    default_version: int | None = None
    chosen: dict[str, str] = {}  # the versions that were made the default, in order, each with the reason
    held: dict[str, Hold] = {}
    #: Under `promote`: a digest of the files with which each version was the default.
    files: dict[str, str] | msgspec.UnsetType = msgspec.UNSET

    def __bool__(self) -> bool:
        return bool(self.chosen or self.held or self.files)

    def holding(self, version: str, hold: Hold) -> "Decisions":
        chosen, files = _without(self.chosen, version), _without(self.files or {}, version)
        return replace(self, chosen=chosen, held=self.held | {version: hold}, files=files or msgspec.UNSET)

    def with_files(self, version: str, digest: str) -> "Decisions":
        files = [*_without(self.files or {}, version).items(), (version, digest)][-_MAX_CHOSEN:]
        return replace(self, files=dict(files))

    @property
    def default(self) -> str:
        """The version that must answer, where there is a `default_version`."""
        return next(reversed(self.chosen), str(self.default_version))

    def choosing(self, version: str, reason: str) -> "Decisions":
        chosen = [*_without(self.chosen, version).items(), (version, reason)][-_MAX_CHOSEN:]
        return replace(self, chosen=dict(chosen), held=_without(self.held, version))


class Plan(NamedTuple):
    """The role of each version that has loaded."""

    default: str | None
    canary: str | None
    shadows: frozenset[str]
    candidate: str | None  # the shadow that is promoted if it agrees
    held: Mapping[str, Hold]

    @property
    def in_use(self) -> set[str]:
        return {version for version in (self.default, self.canary, *self.shadows) if version}


class ClassCount(NamedTuple):
    """The rows to which each version gives one class, and those to which both do."""

    default: int
    shadow: int
    both: int


class Figures(msgspec.Struct, frozen=True):
    """A shadow's comparison with the default, so far. All counts are of rows."""

    against: str = ""  # the version that was the default
    rows: int = 0
    disagreements: int = 0
    agreement: float | None = None
    agreement_on: str | None = None
    max_difference: float | None = None
    class_difference: str = ""
    errors: int = 0
    error: str = ""  # the last one. It has its message only if rows are kept
    skipped: int = 0
    repeated: int = 0
    seconds: float | None = None
    default_seconds: float | None = None
    differing_rows: tuple[dict[str, dict[str, Any]], ...] = ()


def plan(settings: RolloutSettings, decisions: Decisions, loaded: Loaded, present: str | None = None) -> Plan:
    """The `present` default stays for as long as the one that should replace it has not loaded."""
    held = {
        version: hold
        for version, hold in decisions.held.items()
        if version in loaded and (not hold.files or loaded[version] in ("", hold.files))
    }
    usable = [version for version in loaded if version not in held]
    canary, shadow = str(settings.canary and settings.canary.version), str(settings.shadow)
    if settings.default_version is None:
        choices = [version for version in usable if version not in (canary, shadow)]
    else:
        choices = [v for v in (present, decisions.default) if v in usable]
    if not choices:
        return Plan(None, None, frozenset(), None, held)
    default, newest = choices[-1], list(loaded)[-1]
    candidate = newest if settings.promote and newest != default and newest in usable else None
    # A version that was promoted and then replaced has had its trial.
    on_trial = loaded.keys() - {default, *decisions.chosen}
    shadows = frozenset((on_trial & {shadow}) | ({candidate} if candidate else set()))
    return Plan(default, canary if canary in on_trial - held.keys() else None, shadows, candidate, held)


def after_edit(settings: RolloutSettings, decisions: Decisions, present: str | None) -> Decisions:
    """An edit of `default_version` ends the decisions. If it goes back, `promote` must not undo it."""
    if decisions.default_version == settings.default_version:
        return decisions if settings.promote else replace(decisions, files=msgspec.UNSET)
    pinned, canary = settings.default_version, str(settings.canary and settings.canary.version)
    still = {v: hold for v, hold in decisions.held.items() if v == canary != str(pinned)}
    fresh = Decisions(pinned, held=still)  # a canary that failed is not tried again beside another default
    was_pinned = decisions.default_version is not None
    if settings.promote and was_pinned and present and pinned is not None and int(present) > pinned:
        held = {version: hold for version, hold in decisions.held.items() if int(version) > pinned}
        hold = Hold("held", "rolled back by an edit of default_version")
        return replace(fresh, held=still | held).holding(present, hold)
    return fresh


def judge(rule: PromotionRule, figures: Figures, failure: str) -> tuple[bool | None, str]:
    """Whether to promote a shadow, or None if it is too early to say, and the reason."""
    if figures.errors:
        return False, f"it failed on rows that the default answered: {failure}"
    if figures.agreement is None or figures.rows < rule.rows:
        return None, f"{figures.rows:,} of {rule.rows:,} distinct rows are compared"
    agreed = f"{figures.rows - figures.disagreements:,} of {figures.rows:,} distinct rows agree"
    if figures.agreement >= rule.min_agreement and figures.class_difference:
        return False, f"{agreed}, but {figures.class_difference}"
    return figures.agreement >= rule.min_agreement, f"{agreed}, and min_agreement is {rule.min_agreement}"


def class_difference(rule: PromotionRule, classes: Sequence[ClassCount]) -> str:
    """How the shadow fails one class of an output, or empty. It is logged, so it names no class."""
    if not 0 < rule.min_agreement < 1:  # at 1, every row must agree anyway
        return ""
    are_classes = sum(each.default for each in classes) >= _ROWS_A_CLASS * len(classes)
    for default, shadow, both in sorted(classes, reverse=True):
        rows = default + shadow - both
        if are_classes and not shadow:
            return f"it never gives a class that the default gives to {default:,} of them"
        if both < rule.min_agreement * rows:
            allowed = both * math.log(rule.min_agreement) + (rows - both) * math.log1p(-rule.min_agreement)
            if _log_likelihood(rows - both, rows) - allowed > math.log(_CLASS_ODDS * len(classes)):
                return f"only {both:,} of the {rows:,} to which either version gives one of the classes"
    return ""


def promoted(settings: RolloutSettings, decisions: Decisions, loaded: Loaded) -> Decisions:
    """By hand: the canary, or else the shadow, or else the newest version."""
    now, versions = _plan_to_change(settings, decisions, loaded), list(loaded)
    above = versions[versions.index(str(now.default)) + 1 :]
    if not above:
        raise HttpError(409, f"nothing to promote: no version above {now.default} has loaded")
    version = max(above, key=lambda each: (each == now.canary, each in now.shadows, above.index(each)))
    return decisions.choosing(version, "promoted by hand")


def rolled_back(settings: RolloutSettings, decisions: Decisions, loaded: Loaded) -> Decisions:
    """By hand: withdraw the canary, or else go back to the default before, or else to the version below."""
    now, versions = _plan_to_change(settings, decisions, loaded), list(loaded)
    if now.canary:
        return decisions.holding(now.canary, Hold("withdrawn", "rolled back by hand"))
    decisions = decisions.holding(str(now.default), Hold("held", "rolled back by hand"))
    if plan(settings, decisions, loaded).default:
        return decisions
    below = [version for version in versions[: versions.index(str(now.default))] if version not in now.held]
    if not below:
        raise HttpError(
            409, f"nothing to roll back to: no version below {now.default} is loaded and not held"
        )
    return decisions.choosing(below[-1], f"version {now.default} was rolled back by hand")


def position(name: str, version: str, key: bytes) -> float:
    """From 0 up to 1, and the same on every server. A key goes to the canary if this is below its share."""
    digest = hashlib.blake2b(f"{name}/{version}/".encode() + key.strip(), digest_size=6).digest()
    return int.from_bytes(digest) / (1 << 48)


def fails_more(canary: tuple[int, int], default: tuple[int, int]) -> bool:
    """Each is a count of failures and of requests. It is a G-test, so that bad luck withdraws no canary."""
    sides = canary, default if default[1] else (0, _ASSUMED_REQUESTS)
    (failures, requests), (their_failures, their_requests) = sides
    if failures * their_requests <= their_failures * requests:
        return False
    together = _log_likelihood(failures + their_failures, requests + their_requests)
    return sum(_log_likelihood(*side) for side in sides) - together > _EVIDENCE


def _log_likelihood(failures: int, requests: int) -> float:
    return sum(count * math.log(count / requests) for count in (failures, requests - failures) if count > 0)


def _plan_to_change(settings: RolloutSettings, decisions: Decisions, loaded: Loaded) -> Plan:
    if settings.default_version is None:
        raise HttpError(409, "expected a default_version for this model in rowcall.toml, got none")
    if (now := plan(settings, decisions, loaded)).default is None:
        raise HttpError(409, "the model's default version has not loaded")
    return now


def _without(items: Mapping[str, V], key: str) -> dict[str, V]:
    return {name: value for name, value in items.items() if name != key}
