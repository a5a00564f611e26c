"""Recognises the tables whose folders also keep the files of deleted and replaced rows."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress

from pyarrow import fs

# Each kind of table, the folder of its log, and a file there if the folder's name alone is too common.
_LOGS = (
    ("a Delta", "_delta_log", None),
    ("a Hudi", ".hoodie", None),
    ("an Iceberg", "metadata", re.compile(r"(v\d+|\d+-[-0-9a-f]+)(\.gz)?\.metadata\.json(\.gz)?")),
    ("a Paimon", "snapshot", re.compile(r"snapshot-\d+")),
)


def table_holding(filesystem: fs.FileSystem, paths: Iterable[str]) -> str | None:
    """The kind and place of a table that one of these files belongs to, for a message."""
    # A look is a request to an object store, so there the many partition folders are passed over.
    local, seen = isinstance(filesystem, fs.LocalFileSystem), {""}
    for path in paths:
        folder = posixpath.realpath(path) if local else posixpath.normpath(path)
        while (folder := posixpath.dirname(folder)) not in seen:
            seen.add(folder)
            if (local or "=" not in posixpath.basename(folder)) and (kind := _kind(filesystem, folder)):
                return f"{kind} table ({folder})"
    return None


def _kind(filesystem: fs.FileSystem, folder: str) -> str | None:
    for kind, name, proof in _LOGS:
        log = posixpath.join(folder, name)
        with suppress(OSError, UnicodeError):  # a user may be allowed to read the data, and nothing above it
            if filesystem.get_file_info(log).type == fs.FileType.Directory and (
                proof is None
                or any(proof.fullmatch(f.base_name) for f in filesystem.get_file_info(fs.FileSelector(log)))
            ):
                return kind
    return None
