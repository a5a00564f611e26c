"""Which models the operator named: files, URLs, Python names, what is in folders, and rowcall.toml's."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rowcall.backends.builtin import backend_for
from rowcall.errors import InvalidInput
from rowcall.models.names import HUB_ADDRESS, URL
from rowcall.server.repository.config_file import read_config_file, refuse_unknown
from rowcall.server.repository.folders import FolderReader, Found
from rowcall.server.repository.source import Key, Source, as_utf8, file_of


class Catalog:
    """Folders are read again on every call of `sources`, so models that are added later are found too."""

    def __init__(self, arguments: Sequence[str], config_file: Path | None = None) -> None:
        self._arguments, self.config_file = arguments, config_file
        self.tables = read_config_file(config_file) if config_file else {}
        self.rollouts = {name: table.rollout for name, table in self.tables.items()}
        self._named: dict[str, str] = {}
        self._folders: list[tuple[str | None, Path]] = []
        self._served: dict[Key, Source] = {}
        #: What the last reading did not serve, with the reason, and what else it has to say.
        self.skipped: dict[Key, str] = {}
        self.notices: list[str] = []
        self._reserved = {name: table.source for name, table in self.tables.items() if table.source}
        for own, location in (*map(_name_and_location, arguments), *self._reserved.items()):
            self._add(own, location)
        #: Whether there is more than one name, or may be later.
        self.several = len(self._named) > 1 or bool(self._folders) or config_file is not None
        self._check_names()

    def edited(self) -> "Catalog":
        """With rowcall.toml as it is now."""
        catalog = Catalog(self._arguments, self.config_file)
        catalog._served = self._served
        return catalog

    def sources(self) -> dict[Key, Source]:
        """The versions to serve. In a clash, one that is served already keeps its place."""
        held = {source.location for source in self._served.values()}
        reader = FolderReader(held)
        found = sorted(
            self._found(reader), key=lambda each: (not each.source.named, each.source.location not in held)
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
            skipped[_free_key(each, served.keys() | skipped.keys())] = as_utf8(each.reason)
        self._served, self.skipped = served, skipped
        self.notices = list(_triton_notice(reader.ignored_keys))
        return served

    def state(self) -> object:
        """It is quick, and differs whenever `sources` could."""
        return object()

    def _add(self, own: str | None, location: str) -> None:
        if os.path.isdir(location) and not backend_for(Path(location)):
            self._folders.append((own, Path(location)))
            return
        name = own or _name_of(location)
        if name != as_utf8(name):
            raise InvalidInput(as_utf8(f"the name {name} is not UTF-8: give another, as in a={location}"))
        if name in self._named:
            raise InvalidInput(f"two models are named {name!r}: name one, as in a={location}")
        self._named[name] = location

    def _check_names(self) -> None:
        found = list(self._found(FolderReader(())))
        holders: dict[Key, str] = {}
        for each in (each for each in found if not each.reason):
            name, location = each.source.name, each.source.location
            if not _is_same(holder := holders.setdefault((name, each.version), location), location):
                raise InvalidInput(
                    as_utf8(f"two models are named {name!r}, {holder} and {location}: rename one")
                )
        names = {each.source.name for each in found} | self._reserved.keys()
        refuse_unknown(
            self.tables, names, f"{self.config_file}: a table has no source, and no model is named "
        )

    def _found(self, reader: FolderReader) -> Iterator[Found]:
        found = [Found("1", Source(name, location, named=True)) for name, location in self._named.items()]
        for own, folder in self._folders:
            for each in reader.read(folder, own):
                # A name that rowcall.toml gives a source is that model's alone.
                reserved = self._reserved.get(each.source.name)
                if reserved is None or (own and str(folder) == reserved):
                    found.append(replace(each, source=replace(each.source, folder=folder)))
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
