"""What `rowcall cache` does. Files are read in a child process, since a damaged one can kill its reader."""

import json
import logging
import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import lmdb

from rowcall.cache.crash_marks import died_in
from rowcall.cache.entries import unpack
from rowcall.cache.environment import Damaged
from rowcall.cache.folder import generation_names, guarded, remove
from rowcall.cache.generation import NAME, Generation, is_intact
from rowcall.errors import InvalidInput, RowcallError


@dataclass
class Survey:
    """Rows and bytes by model id. A row that is in two generations counts once."""

    rows: dict[str, int] = field(default_factory=Counter)
    size: dict[str, int] = field(default_factory=Counter)
    labels: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # by file name
    disk: int = 0


def survey(folder: Path, names: list[str] | None = None, *, thorough: bool = False) -> Survey:
    """Of the named generations or all. `thorough` also verifies the pages that no row leads to."""
    folder = _existing(folder)
    total, sound = Survey(), list[str]()
    for name in generation_names(folder) if names is None else names:
        try:
            size = (folder / name).stat().st_size
        except FileNotFoundError:  # evicted meanwhile
            continue
        command = [sys.executable, "-P", "-m", __name__, str(folder), "1" * thorough, name, *sound]
        try:
            # Garbage can also send LMDB round in circles.
            child = subprocess.run(command, capture_output=True, text=True, timeout=60 + size / 1e6)
            problem = (
                f"reading it killed the reader (signal {-child.returncode})" if child.returncode < 0 else ""
            )
        except subprocess.TimeoutExpired:
            problem = "reading it does not end"
        if not problem and child.returncode:
            raise RowcallError(f"cannot read {folder / name}: {child.stderr.strip().splitlines()[-1]}")
        part = Survey(problems={name: problem}) if problem else Survey(**json.loads(child.stdout))
        for model, rows in part.rows.items():
            total.rows[model] += rows
            total.size[model] += part.size[model]
        total.labels = part.labels | total.labels
        total.problems |= part.problems
        total.disk += size
        sound += [] if part.problems else [name]
    return total


def clear(folder: Path, names: list[str] | None = None) -> int:
    """Remove the named generations or all, and nothing else. Returns their size."""
    folder = _existing(folder)
    if names is None:
        names = [name.removesuffix("-lock") for name in os.listdir(folder)]
    paths = {folder / name for name in names if NAME.fullmatch(name)}
    if not paths:
        return 0
    try:
        with guarded(folder):
            size = sum(path.stat().st_size for path in paths if path.exists())
            for path in paths:
                remove(path)
    except OSError as error:
        raise RowcallError(f"cannot clear {folder}: {error.strerror}") from None
    return size


def recover(folder: Path) -> None:
    """Check the generations in which a process died, and remove them if they are damaged."""
    with suppress(OSError, RowcallError), died_in(folder, generation_names(folder)) as names:
        if problems := survey(folder, names, thorough=True).problems:
            clear(folder, list(problems))
            notice = (
                "the cache in %s had damaged files that ended a process, whose rows are computed again: %s"
            )
            logging.getLogger("rowcall").warning(notice, folder, ", ".join(problems))


def _existing(folder: Path) -> Path:
    if not folder.expanduser().is_dir():
        raise InvalidInput(f"expected a cache folder, got {folder}, which is no folder")
    return folder.expanduser().resolve()


def _open(folder: Path, names: list[str]) -> list[Generation | None]:
    writable, paths = os.access(folder, os.W_OK), (folder / name for name in names)
    with guarded(folder) if writable else nullcontext():
        return [Generation(path, writable=writable) if path.exists() else None for path in paths]


def _read(generation: Generation, newer: list[Generation], result: Survey) -> None:
    count, last, bad = 0, b"", 0
    expected, records = generation.count, generation.records()
    while chunk := list(islice(records, 256)):
        count += len(chunk)
        keys = [key for key, _ in chunk]
        # A walk passes over the inner pages' keys, which only a search reads.
        if keys[0] <= last or keys != sorted(keys) or generation.holds(keys) != keys:
            raise Damaged("its keys are out of order")
        last, again = keys[-1], {key for other in newer for key in other.holds(keys)}
        for key, record in chunk:
            if not is_intact(key, record):
                bad += 1
            elif len(fields := unpack(key)) == 1:
                result.labels[fields[0].hex()] = unpack(record[:-5])[0]
            elif key not in again:
                result.rows[fields[0].hex()] += 1
                result.size[fields[0].hex()] += len(key) + len(record)
    if bad:
        raise Damaged(f"{bad:,} of its values have a wrong checksum")
    if count < expected:
        raise Damaged(f"only {count:,} of its {expected:,} entries can be reached")


def _child(folder: str, thorough: str, name: str, *newer: str) -> None:
    result = Survey()
    try:
        generation, *others = _open(Path(folder), [name, *newer])
        try:
            if generation is not None:
                _read(generation, [other for other in others if other], result)
                if thorough and (flaws := generation.flaws()):
                    raise Damaged(flaws[0])
        except (lmdb.Error, MemoryError, OverflowError) as error:
            raise Damaged(f"{type(error).__name__}: {error}") from None
    except Damaged as damage:
        result.problems[name] = str(damage)
    print(json.dumps(vars(result)))


if __name__ == "__main__":
    _child(*sys.argv[1:])
