"""The state of a model's files, which shows when they change."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

Stamp = dict[Path, tuple[int, ...] | None]


def stamp_of(paths: Iterable[Path]) -> Stamp:
    return {path.absolute(): _stat(path) for path in paths}


def stamp_around(file: Path | None) -> Stamp:
    """Until a model has loaded and lists its files, any file beside it may hold its weights."""
    return stamp_of([file, *_neighbours(file)] if file else [])


def _neighbours(file: Path) -> list[Path]:
    """Logs and caches are left out: they change all the time."""
    with suppress(OSError):
        return [
            path for path in file.parent.iterdir() if path.is_file() and path.suffix not in (".log", ".mdb")
        ]
    return []


def _stat(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
