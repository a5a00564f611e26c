"""Which models the operator named: single ones, what sources list, and rowcall.toml's."""

import os
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rowcall.errors import InvalidInput
from rowcall.models.names import HUB_ADDRESS, MLFLOW_URI, URL
from rowcall.server.repository.config_file import read_config_file, refuse_unknown
from rowcall.server.repository.source import Key, Source, as_utf8, file_of
from rowcall.server.repository.sources import lister_for
from rowcall.server.repository.sources.lister import REMOTE_POLL, Found, Lister, Place
from rowcall.server.rollout.settings import NO_SETTINGS, RolloutSettings


class Catalog:
    """Each call of `sources` reads the folders again, and takes the last listing of each remote source."""

    def __init__(
        self,
        arguments: Sequence[str],
        config_file: Path | None = None,
        *,
        poll_interval: float = REMOTE_POLL,
        before: "Catalog | None" = None,
    ) -> None:
        self._arguments, self.config_file, self._poll_interval = arguments, config_file, poll_interval
        self.tables = read_config_file(config_file) if config_file else {}
        self.listers: list[Lister] = []
        self._named: dict[str, str] = {}
        self._served: dict[Key, Source] = before._served if before else {}
        #: From the last reading. The rollouts have numbers in the place of aliases.
        self.rollouts: dict[str, RolloutSettings] = {}
        self.skipped: dict[Key, str] = {}  # what is not served, and why
        self.troubles: dict[str, str] = {}
        self.notices: list[str] = []
        self._reserved = {name: table.source for name, table in self.tables.items() if table.source}
        places = [Place(*_name_and_location(argument), False, poll_interval) for argument in arguments]
        places += [Place(n, at, self.tables[n].allow_code, poll_interval) for n, at in self._reserved.items()]
        # A served folder stays one, or a file put there could make it a named model, which may run code.
        known = {p: it for p, it in before._places.items() if it or URL.match(p.location)} if before else {}
        self._places: dict[Place, Lister | None] = {
            p: known[p] if p in known else lister_for(p) for p in places
        }
        for place in places:
            self._add(place, self._places[place])
        #: Whether there is more than one name, or may be later.
        self.several = len(self._named) > 1 or bool(self.listers) or config_file is not None
        self._check_names()
        self._follow_aliases()

    def edited(self) -> "Catalog":
        """With rowcall.toml as it is now."""
        return Catalog(self._arguments, self.config_file, poll_interval=self._poll_interval, before=self)

    def sources(self) -> dict[Key, Source]:
        """The versions to serve. In a clash, one that is served already keeps its place."""
        held = {source.location for source in self._served.values()}
        self._follow_aliases()
        found = sorted(
            self._found(held), key=lambda each: (not each.source.named, each.source.location not in held)
        )
        served: dict[Key, Source] = {}
        unserved = [each for each in found if each.reason]
        for each in (each for each in found if not each.reason):
            holder = served.setdefault((each.source.name, each.version), each.source)
            if not _is_same(holder.location, each.source.location):
                reason = f"{each.source.location} has the name and the version of {holder.location}"
                unserved.append(replace(each, reason=reason))
        skipped: dict[Key, str] = {}
        for each in unserved:
            skipped[_free_key(each, served.keys() | skipped.keys())] = each.source.spelled(each.reason)
        self._served, self.skipped = served, skipped
        self.notices += _triton_notice(ChainMap(*(dict(lister.ignored_keys) for lister in self.listers)))
        return served

    def state(self) -> object:
        """It is quick, and changes whenever `sources` would give something else. It starts the polls."""
        return [lister.state() for lister in self.listers]

    def _follow_aliases(self) -> None:
        """If the default's alias is deleted, the version that had it goes on serving."""
        troubles = {lister.name or lister.shown: lister.trouble for lister in self.listers if lister.trouble}
        rollouts, notices, by_name = {}, [], {lister.name: lister.aliases for lister in self.listers}
        for name, table in self.tables.items():
            versions, trouble = dict(by_name.get(name) or {}), troubles.get(name)
            for key, alias in table.aliases.items():
                problem = f"{self.config_file}, [models.{name}]: {key}: "
                if by_name.get(name) is None:
                    raise InvalidInput(f"{problem}expected a number: only a registered model has aliases")
                if alias in versions:
                    continue
                problem += trouble or f"no version has the alias {alias!r}"
                if key != "default_version":
                    notices.append(problem)
                elif (last := self.rollouts.get(name, NO_SETTINGS).default_version) is None:
                    raise InvalidInput(problem)
                else:
                    versions[alias], troubles[name] = last, problem
                    notices.append(problem)
            rollouts[name] = table.rollout(versions)
        self.rollouts, self.troubles, self.notices = rollouts, troubles, notices

    def _add(self, place: Place, lister: Lister | None) -> None:
        if lister:
            self.listers.append(lister)
            return
        name, location = place.name or _name_of(place.location), place.location
        if name != as_utf8(name):
            raise InvalidInput(as_utf8(f"the name {name} is not UTF-8: give another, as in a={location}"))
        if name in self._named:
            raise InvalidInput(f"two models are named {name!r}: name one, as in a={location}")
        self._named[name] = location

    def _check_names(self) -> None:
        found = list(self._found(()))
        holders: dict[Key, str] = {}
        for each in (each for each in found if not each.reason):
            name, location = each.source.name, each.source.location
            if not _is_same(holder := holders.setdefault((name, each.version), location), location):
                raise InvalidInput(
                    as_utf8(f"two models are named {name!r}, {holder} and {location}: rename one")
                )
        names = {each.source.name for each in found} | self._reserved.keys()
        names |= {lister.name for lister in self.listers if lister.name}
        refuse_unknown(
            self.tables, names, f"{self.config_file}: a table has no source, and no model is named "
        )

    def _found(self, served: Collection[str]) -> Iterator[Found]:
        found = [Found("1", Source(name, location, named=True)) for name, location in self._named.items()]
        for lister in self.listers:
            for each in lister.read(served):
                # A name that rowcall.toml gives a source is that model's alone.
                reserved = self._reserved.get(each.source.name)
                if reserved is None or (lister.place.name and lister.place.location == reserved):
                    found.append(each)
                elif not Path(each.source.location).resolve().is_relative_to(Path(reserved).resolve()):
                    reason = f"{each.source.location} has the name of a model in {self.config_file}"
                    found.append(replace(each, reason=reason))
        for each in found:
            source, reason = each.source, each.reason
            if table := self.tables.get(source.name):
                source = replace(source, options=table.options)
            if source.name != as_utf8(source.name):
                reason = f"the name of {source.location} is not UTF-8"
            yield Found(each.version, source, reason)


def _triton_notice(ignored: Mapping[str, frozenset[str]]) -> Iterator[str]:
    if names := sorted(name for name, keys in ignored.items() if keys):
        keys = sorted(frozenset().union(*ignored.values()))
        yield (
            f"in config.pbtxt for {', '.join(names)}, these keys are ignored: {', '.join(keys)}. "
            "Types, and shapes without a reshape, come from the model"
        )


def _free_key(found: Found, taken: set[Key]) -> Key:
    """Where its name is taken, it is listed under its file's name, or else under its whole path."""
    path = Path(found.source.location)
    names = [found.source.name, *[path.name] * (path.stem == found.source.name), str(path)]
    keys = [(as_utf8(name), found.version) for name in names]
    return next((key for key in keys if key not in taken), keys[-1])


def _is_same(one: str, other: str) -> bool:
    return one == other or os.path.realpath(one) == os.path.realpath(other)


def _name_and_location(argument: str) -> tuple[str | None, str]:
    name, equals, location = argument.partition("=")
    has_name = equals and name and "/" not in name and not os.path.exists(argument)
    return (name, location) if has_name else (None, argument)


def _name_of(location: str) -> str:
    if HUB_ADDRESS.match(location):
        from rowcall.backends.huggingface.download import parse_address

        return parse_address(location)[0].partition("/")[2]
    if MLFLOW_URI.match(location):  # a registered model's name, or the last part of a run's path
        return location.rstrip("/").split("/")[1 if location.startswith("models") else -1]
    if os.path.isdir(location):
        return Path(os.path.abspath(location)).name
    if URL.match(location):
        parts = urlsplit(location)
        last = unquote(
            parts.path.rstrip("/").removesuffix("/infer").partition("/versions/")[0].rpartition("/")[2]
        )
        is_server = parts.scheme.removesuffix("s") in ("http", "grpc", "graphpipe")
        return (last if is_server else Path(last).stem) or "model"
    file = file_of(location)
    return file.stem if file else location.partition(":")[0].rpartition(".")[2]
