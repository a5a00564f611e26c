"""The results of earlier searches, so that the next start is quick.

Format 1: a ZIP archive without compression for each result, named by its key. It holds `record.json` and the
files of the candidate that was kept. An archive appears whole, by a rename, and its checksums show damage.
Nothing in it is code.
"""

import hashlib
import json
import logging
import os
import platform
import re
import subprocess
import tempfile
import zipfile
from contextlib import suppress
from glob import glob
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec

import rowcall
from rowcall.file_modes import mode_for_rows
from rowcall.models.optimization_record import Record

log = logging.getLogger("rowcall")

FORMAT = 1
MOST_BYTES = 8 << 30
_RECORD = "record.json"
_LIBRARIES = (
    *("numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "onnxscript"),
    *("openvino", "pillow", "tokenizers", "torch", "transformers"),
)


class _Entry(msgspec.Struct):
    format: int
    key: str
    record: Record


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ROWCALL_OPTIMIZE_DIR") or f"{caches}/rowcall/optimize").expanduser()


def key_of(fingerprint: str, on_gpu: bool, *settings: object) -> str:
    versions = [rowcall.__version__, *map(_version, _LIBRARIES)]
    facts = fingerprint, _cpu(), _gpus() if on_gpu else None, versions, settings
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def read(key: str, into: Path) -> Record | None:
    """The stored record, with the files of its candidate put `into` a folder."""
    path = _path(key)
    try:
        with zipfile.ZipFile(path) as archive:
            entry = msgspec.json.decode(archive.read(_RECORD), type=_Entry)
            if (entry.format, entry.key) != (FORMAT, key):
                raise ValueError("it holds another result")
            archive.extractall(into)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:  # damage can make zipfile raise nearly anything
        log.warning("%s cannot be read, so the candidates are tried again: %s", path, error)
        return None
    with suppress(OSError):
        os.utime(path)
    return entry.record


def write(key: str, record: Record, files: Path | None) -> None:
    """Of several writers, the last one wins. A failure costs only the next start's time."""
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as draft:
            with zipfile.ZipFile(Path(draft, path.name), "w") as archive:
                archive.writestr(_RECORD, msgspec.json.encode(_Entry(FORMAT, key, record)))
                for file in sorted(files.iterdir()) if files else ():
                    archive.write(file, file.name)
            Path(draft, path.name).chmod(mode_for_rows(path.parent))  # it may hold a private model's weights
            Path(draft, path.name).replace(path)
    except OSError as error:
        log.warning(
            "the result cannot be stored in %s, so each start will repeat the search: %s", folder(), error
        )
    else:
        _trim(path)


def _path(key: str) -> Path:
    return folder() / f"v{FORMAT}-{key}.zip"


def _trim(newest: Path) -> None:
    """Remove the archives that were used longest ago, those that a killed writer left included."""
    found = []
    # Unlike `Path.glob`, this goes on when another writer's draft has just gone.
    names = (
        name for pattern in ("v*.zip", ".draft-*/v*.zip") for name in glob(pattern, root_dir=newest.parent)
    )
    for path in map(newest.parent.joinpath, names):
        with suppress(OSError):
            if re.fullmatch(r"v\d+-[0-9a-f]{64}\.zip", path.name):
                found.append((path == newest, (status := path.stat()).st_mtime, status.st_size, path))
    total = 0
    for is_newest, _, size, path in sorted(found, reverse=True):
        total += size
        if total > MOST_BYTES and not is_newest:
            with suppress(OSError):
                path.unlink()


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _cpu() -> list[str]:
    """Its name and instructions. A virtual machine may hide some of those that the name implies."""
    lines: list[str] = []
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    named = {line for line in lines if line.startswith(("model name", "flags", "CPU part", "Features"))}
    return [platform.machine(), *(sorted(named) or [platform.processor()])]


def _gpus() -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        return re.sub(r"\(UUID.*", "", subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=60))
    return None
