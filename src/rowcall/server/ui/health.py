"""What is wrong with a model, in any of its versions. It is asked of every model at each poll."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from rowcall.server.repository.repository import NO_WORKER, Repository
from rowcall.server.request_stats import CALLERS_CAUSES
from rowcall.server.rollout.rollouts import Rollout
from rowcall.server.rollout.status import missing_versions
from rowcall.server.slot import Slot
from rowcall.server.ui.history import History

_FAILING_SHARE = 0.05  # of the requests that callers got right
_MANY = 20  # callers' errors. Fewer may be someone who tries things out
_MINUTE = 12  # steps of the history


class Trouble(NamedTuple):
    tone: Literal["bad", "warn"]  # with "bad", callers get errors now. It sorts first
    text: str


def troubles_of(repository: Repository, history: History, name: str) -> list[Trouble]:
    slots, rollout = repository.versions.get(name, {}), repository.rollouts.by_name.get(name)
    default, found = repository.defaults.get(name), list[Trouble]()
    for version, slot in slots.items():
        has_callers = slot is default or default is None or bool(rollout and version == rollout.plan.canary)
        for tone, text in (*_of_loading(slot, has_callers), *_of_traffic(slot, history)):
            found.append(Trouble(tone, f"Version {version} {text}"))
    missing = [
        f"Version {v} is named in rowcall.toml, but is not there" for v in missing_versions(repository, name)
    ]
    for text in filter(None, [repository.troubles.get(name), *missing]):
        found.append(Trouble("warn" if default else "bad", text))
    if rollout and rollout.is_active:
        found += _of_rollout(rollout, history)
    return sorted(found, key=lambda trouble: trouble.tone)


def _of_loading(slot: Slot, has_callers: bool) -> Iterator[Trouble]:
    tone: Literal["bad", "warn"] = "bad" if has_callers and not slot.skipped else "warn"
    if slot.endpoint and not slot.ready:
        yield Trouble(tone, f"is not ready: {NO_WORKER}")
    if slot.reason and slot.can_answer:
        yield Trouble("warn", f"failed to reload, and its old model still answers: {slot.reason}")
    elif slot.reason not in ("", "unloaded"):
        yield Trouble(tone, f"is unavailable: {slot.reason}")


def _of_traffic(slot: Slot, history: History) -> Iterator[Trouble]:
    stats = slot.stats
    if history.is_stalled(slot):
        yield Trouble("warn", "has requests that wait, and answers none")
    if not stats.last_failures:
        return
    window, minute = history.counts(slot), history.counts(slot, _MINUTE)
    if window.failed:
        latest = minute if minute.answered or minute.failed else window  # silence is no recovery
        is_failing = latest.failed >= _FAILING_SHARE * (latest.failed + latest.answered)
        counts = latest if is_failing else window
        span = "minute" if counts is minute else "5 minutes"
        text = f"failed {counts.failed:,} of {counts.failed + counts.answered:,} requests in the last {span}"
        yield Trouble("bad" if is_failing else "warn", text)
    elif any(
        each.time > stats.last for cause, each in stats.last_failures.items() if cause not in CALLERS_CAUSES
    ):
        yield Trouble("warn", "has answered no request since it last failed")
    for errors, words in (
        (window.invalid_input, "refused most"),
        (window.cancelled, "lost the callers of most"),
    ):
        if errors >= max(_MANY, window.answered + 1):
            yield Trouble("warn", f"{words} of its recent requests, {errors:,} of {sum(window):,}")


def _of_rollout(rollout: Rollout, history: History) -> Iterator[Trouble]:
    plan = rollout.plan
    for version, hold in plan.held.items():
        if int(version) > int(plan.default or 0):  # a later default has settled the others
            yield Trouble("warn", f"Version {version} is {hold.state}: {hold.reason}")
    for version, shadow in rollout.shadows.items():
        if shadow.failure and version not in plan.held:
            yield Trouble("warn", f"Version {version} fails as a shadow: {shadow.failure}")
    # A canary that wants other inputs fails with a caller's error. Only the canary knows whose fault it was.
    if rollout.canary and history.covers(rollout.canary.refused_at):
        yield Trouble("bad", f"Version {plan.canary}, the canary, refuses requests that the default answers")
    if rollout.default is None:
        yield Trouble("bad", "It has no default version that can answer")
