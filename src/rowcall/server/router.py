"""Picks the model and the version for a request, for every transport and API."""

from collections.abc import Callable, Mapping
from time import monotonic

from rowcall.errors import Unavailable
from rowcall.server.call import Call
from rowcall.server.errors import HttpError
from rowcall.server.repository.repository import NO_WORKER, Repository
from rowcall.server.slot import Slot
from rowcall.tensors import Signature, listed


class Router:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def route(self, name: str, version: str | None, call: Call, headers: Mapping[bytes, bytes]) -> Slot:
        """For an inference request. One that names no version may go to the model's canary."""
        if slot := self._repository.direct.get((name, version) if version else name):
            return slot
        rollout = self._repository.rollouts.by_name.get(name)
        if rollout and rollout.default and not version:
            if not rollout.is_active:  # its default is untried, and may turn out to be broken
                call.reroute = lambda: self._repository.defaults.get(name)
            return rollout.canary.pick(call, headers) if rollout.canary else rollout.default
        return self.find(name, version, is_call=True)

    def find(self, name: str, version: str | None = None, *, is_call: bool = False) -> Slot:
        """With no version, the default one. A call that is turned away counts as that version's failure."""
        if not version and (slot := self._repository.defaults.get(name)):
            return slot
        if version and (slot := self._repository.slots.get((name, version))) and slot.available:
            return slot
        versions = self.versions_of(name)
        if version and version not in versions:
            raise HttpError(404, f"unknown version {version!r} of model {name!r}: it has {listed(versions)}")
        slot = versions[version or self._repository.rollouts.pinned(name, versions) or max(versions, key=int)]
        if slot.retry_at <= monotonic():
            return slot
        problem = f"model {name!r} is not ready: {slot.reason or 'it has no default version'}"
        if is_call:
            slot.stats.failed(Unavailable(problem))
        raise HttpError(503, problem)

    def versions_of(self, name: str) -> dict[str, Slot]:
        """Whether they are available or not."""
        if versions := self._repository.versions.get(name):
            return versions
        if trouble := self._repository.troubles.get(name):
            raise HttpError(503, f"model {name!r} is not ready: {trouble}")
        raise HttpError(404, f"unknown model {name!r}: this server has {listed(self._repository.defaults)}")

    def find_ready(self, name: str, version: str | None = None) -> Slot:
        """For a readiness check. An inference request uses `find`, and waits for a worker."""
        slot = self.find(name, version)
        if not slot.ready:
            raise HttpError(
                503, f"model {name!r} is not ready: {NO_WORKER if slot.endpoint else slot.reason}"
            )
        return slot

    def find_by_hub_name(self, name: str, suits: Callable[[Signature], bool]) -> Slot:
        """`name` may start with an owner, as in "org/model". It may be empty if only one model `suits`."""
        defaults = self._repository.defaults
        name = name if name in defaults else name.rpartition("/")[2]
        if not name:
            suitable = [each for each, slot in defaults.items() if _may_suit(slot, suits)]
            name = suitable[0] if len(suitable) == 1 else ""
        return self.find(name)

    def only_name(self, path_with_name: str) -> str:
        """The model for a route that names none. If there are several, the error suggests the other path."""
        models = self._repository.versions
        if len(models) == 1:
            return next(iter(models))
        names = [name for name, slots in models.items() if not all(slot.skipped for slot in slots.values())]
        if len(names) != 1:
            raise HttpError(
                404, f"expected {path_with_name}, since this server has {len(names)} models; or see /ui"
            )
        return names[0]


def _may_suit(slot: Slot, suits: Callable[[Signature], bool]) -> bool:
    return slot.description is None or any(suits(method.signature) for method in slot.describe().choices)
