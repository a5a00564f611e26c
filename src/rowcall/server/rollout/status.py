"""What a model's rollout looks like from outside."""

from typing import Literal

import msgspec

from rowcall.server.repository.repository import Repository
from rowcall.server.rollout import policy
from rowcall.server.rollout.policy import Figures
from rowcall.server.rollout.rollouts import Rollout
from rowcall.server.rollout.settings import NO_SETTINGS, PromotionRule

State = Literal["default", "canary", "shadow", "held", "withdrawn", "standby", "unavailable"]


class VersionStatus(msgspec.Struct):
    version: str
    state: State
    reason: str
    share: float = 0.0
    requests: int = 0
    errors: int = 0
    shadow: Figures | None = None


class RolloutStatus(msgspec.Struct):
    name: str
    default_version: str | None
    pinned: bool
    promote: PromotionRule | None
    versions: list[VersionStatus]


def missing_versions(repository: Repository, name: str) -> list[str]:
    """Those that rowcall.toml names, but that are not there."""
    if (settings := repository.rollouts.settings.get(name)) is None:
        return []
    named = {settings.default_version, settings.shadow, settings.canary and settings.canary.version} - {None}
    return sorted(set(map(str, named)) - repository.versions.get(name, {}).keys())


def status_of(repository: Repository, name: str) -> RolloutStatus:
    rollout = repository.rollouts.by_name.get(name)
    settings = rollout.settings if rollout else repository.rollouts.settings.get(name, NO_SETTINGS)
    versions = {
        version: VersionStatus(version, "unavailable", "rowcall.toml names it, but it is not there")
        for version in missing_versions(repository, name)
    }
    for version, slot in repository.versions.get(name, {}).items():
        if not slot.available or rollout is None:
            versions[version] = VersionStatus(version, "unavailable", slot.reason)
        else:
            counts = slot.stats.requests, slot.stats.errors.total()
            versions[version] = VersionStatus(
                version, *_role(rollout, version), *counts, rollout.figures(version)
            )
    ordered = [versions[version] for version in sorted(versions, key=int)]
    default = rollout.plan.default if rollout else None
    return RolloutStatus(name, default, settings.default_version is not None, settings.promote, ordered)


def _role(rollout: Rollout, version: str) -> tuple[State, str, float]:
    """Its state, the reason, and its share."""
    plan, share = rollout.plan, rollout.canary.share if rollout.canary else 0.0
    if version == plan.default:
        return "default", rollout.decisions.chosen.get(version, ""), 1 - share
    if hold := plan.held.get(version):
        return hold.state, hold.reason, 0.0
    reason = ""
    if shadow := rollout.shadows.get(version):
        rule = rollout.settings.promote if version == plan.candidate else None
        reason = policy.judge(rule, shadow.figures, shadow.failure)[1] if rule else shadow.failure
    if version == plan.canary:
        return "canary", reason, share
    return "shadow" if shadow else "standby", reason, 0.0
