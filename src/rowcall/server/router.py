"""Picks the model and the version for a request, for every transport and API."""

from collections.abc import Callable, Mapping

from rowcall.server.call import Call
from rowcall.server.endpoint import Endpoint
from rowcall.server.errors import HttpError
from rowcall.server.repository.repository import NO_WORKER, Entry, Repository
from rowcall.tensors import Signature, listed


class Router:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def route(self, name: str, version: str | None, call: Call, headers: Mapping[bytes, bytes]) -> Endpoint:
        """For an inference request. One that names no version may go to the model's canary."""
        if endpoint := self._repository.direct.get((name, version) if version else name):
            return endpoint
        rollout = self._repository.rollouts.by_name.get(name)
        if rollout and rollout.default and not version:
            return rollout.canary.pick(call, headers) if rollout.canary else rollout.default
        return self.find(name, version)

    def find(self, name: str, version: str | None = None) -> Endpoint:
        """With no version, the default one."""
        if not version and (endpoint := self._repository.latest.get(name)):
            return endpoint
        if version and (entry := self._repository.entries.get((name, version))) and entry.endpoint:
            return entry.endpoint
        versions = self.versions_of(name)
        if version and version not in versions:
            raise HttpError(404, f"unknown version {version!r} of model {name!r}: it has {listed(versions)}")
        reason = versions[version or max(versions, key=int)].reason or "its default version has not loaded"
        raise HttpError(503, f"model {name!r} is not ready: {reason}")

    def versions_of(self, name: str) -> dict[str, Entry]:
        """Whether they have loaded or not."""
        if versions := {key[1]: entry for key, entry in self._repository.entries.items() if key[0] == name}:
            return versions
        raise HttpError(404, f"unknown model {name!r}: this server has {listed(self._repository.latest)}")

    def find_ready(self, name: str, version: str | None = None) -> Endpoint:
        """For a readiness check. An inference request uses `find`, and waits for a worker."""
        endpoint = self.find(name, version)
        if not endpoint.engine.ready:
            raise HttpError(503, f"model {name!r} is not ready: {NO_WORKER}")
        return endpoint

    def find_by_hub_name(self, name: str, suits: Callable[[Signature], bool]) -> Endpoint:
        """`name` may start with an owner, as in "org/model". It may be empty if only one model `suits`."""
        latest = self._repository.latest
        name = name if name in latest else name.rpartition("/")[2]
        if not name:
            suitable = [
                each
                for each, endpoint in latest.items()
                if any(map(suits, endpoint.engine.current().choices.values()))
            ]
            name = suitable[0] if len(suitable) == 1 else ""
        return self.find(name)

    def only_name(self, path_with_name: str) -> str:
        """The model for a route that names none. If there are several, the error suggests the other path."""
        entries = self._repository.entries
        if len(entries) == 1:
            return next(iter(entries))[0]
        names = {name for (name, _), entry in entries.items() if not entry.skipped}
        if len(names) != 1:
            raise HttpError(
                404, f"expected {path_with_name}, since this server has {len(names)} models; or see /ui"
            )
        return names.pop()
