"""The state of a model's files, which shows when they change."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rowcall.errors import ModelError
from rowcall.models.names import PLAN

Stamp = dict[Path, tuple[int, ...] | None]

_ONE_COPY = 600 * 10**9  # nanoseconds within which the files of a new folder are taken to belong together


def stamp_of(paths: Iterable[Path]) -> Stamp:
    return {path.absolute(): state_of(path) for path in paths}


def stamp_around(file: Path | None) -> Stamp:
    """Until a model has loaded and lists its files, any file beside it may hold its weights."""
    return stamp_of([file, *_neighbours(file)] if file else [])


def refuse_mix(old: Stamp, new: Stamp) -> None:
    """One model's files, as they were when it last loaded and as they are. All must be new, or none.

    Nothing shows that new weights belong to an old graph, and a copy may pause for any time between the two.
    """
    kept = {path: state for path, state in new.items() if state and state == old.get(path)}
    changed = [path for path, state in new.items() if path in old and state != old[path]]
    if not kept or not changed:
        return
    newest = max(state[-1] for state in new.values() if state)
    if all(old[path] is None for path in changed) and newest - min(s[-1] for s in kept.values()) < _ONE_COPY:
        return  # the rest of the first copy has come
    raise ModelError(
        f"{changed[0]} has changed, but not {', '.join(map(str, kept))}, and a mix of old and new files "
        "is not served: replace those too, or touch them if they are to stay"
    )


def digest_of(stamp: Stamp) -> str:
    """Of the files' contents. Unlike a fingerprint, it depends on no option and on no library's version."""
    digests = []
    for path in filter(Path.is_file, stamp):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _neighbours(file: Path) -> list[Path]:
    """Logs and caches change all the time. Files of its own kind are other models, maybe thousands."""
    others = (".log", ".mdb", *[file.suffix] * bool(file.suffix and file.name not in ("config.json", PLAN)))
    with suppress(OSError), os.scandir(file.parent) as entries:
        return [Path(each) for each in entries if not each.name.endswith(others) and each.is_file()]
    return []


def state_of(path: Path | str) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
