"""What a folder of parts records of its job, so that only the same job resumes it."""

import hashlib
import inspect
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from rowcall.data.dataset import DataSet
from rowcall.data.files import File
from rowcall.data.path_column import MAX_FILE_BYTES
from rowcall.errors import InvalidInput, Option
from rowcall.jobs.job import Job
from rowcall.jobs.parts.shares import Piece, ShareSize
from rowcall.jobs.scorer import Scorer
from rowcall.models.python_code import FILE_MODULE
from rowcall.models.wrapper import users_object

#: Raise it when the meaning of a field changes, or the same options come to give other rows or columns.
#: Format 1 has no digests and no sizes of parts, and its jobs skip blank rows.
VERSION = 2
SAMPLE_ROWS = 16
_MOST_NAMED = 3  # files, in a message
_MODEL_CHANGES = {
    "fingerprint": "the model has another fingerprint",
    "code": "the model's code has changed",
    "answers": f"the model gives other answers for the first {SAMPLE_ROWS} rows",
}


class InputFile(msgspec.Struct, frozen=True):
    path: str
    size: int
    modified: int | None
    pieces: int
    digest: str | None = None


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    model: dict[str, str]
    #: Those that are not at their defaults.
    options: dict[str, Any]
    inputs: list[InputFile]
    #: The digest of the files that a column names.
    named_files: str | None = None
    shares: Sequence[ShareSize] = ()
    #: The counts of all the parts, once the job is complete.
    total: dict[str, int] | None = None
    part_sizes: Sequence[int] = ()

    def changes_from(self, old: "Manifest") -> list[tuple[object, ...]]:
        """Each difference, as the parts of a message."""
        inputs = self.inputs
        if old.version == 1:
            inputs = [msgspec.structs.replace(file, digest=None) for file in inputs]
        keys = [key for key in _MODEL_CHANGES if key in self.model and self.model[key] != old.model.get(key)]
        if keys == ["answers"] and (self.options, inputs) != (old.options, old.inputs):
            keys = []  # it may have been given other rows
        changes: list[tuple[object, ...]] = [(_MODEL_CHANGES[key],) for key in keys[:1]]
        for name in sorted({*self.options, *old.options}):
            before, now = (repr(m.options[name]) if name in m.options else "not given" for m in (old, self))
            if old.options.get(name) != self.options.get(name):
                changes.append((Option(name), f" was {before} and is now {now}"))
        files = list(_file_changes(old.inputs, inputs))
        if not files and old.named_files and self.named_files not in (None, old.named_files):
            changes.append(("a file that ", Option("path_column"), " names has changed"))
        if len(files) > _MOST_NAMED + 1:
            files[_MOST_NAMED:] = [f"{len(files) - _MOST_NAMED:,} more files differ"]
        return changes + [(text,) for text in files]


def _file_changes(old: list[InputFile], new: list[InputFile]) -> Iterator[str]:
    before, now = ({file.path: file for file in files} for files in (old, new))
    for path in before | now:
        if before.get(path) != now.get(path):
            change = "is new" if path not in before else "was modified" if path in now else "is gone"
            yield f"the input {path} {change}"
    if before == now and old != new:
        yield "the inputs are in another order"


def read_manifest(data: bytes, folder: str) -> Manifest | None:
    """None if it is empty or damaged."""
    try:
        if (version := json.loads(data)["version"]) in (1, VERSION):
            return msgspec.json.decode(data, type=Manifest)
    except (ValueError, LookupError, TypeError, msgspec.DecodeError):
        return None
    raise InvalidInput(
        f"cannot resume {folder}: expected format {VERSION}, got {version!r}. Use the rowcall that wrote it"
    )


def manifest_of(
    job: Job[Any, Any],
    scorer: Scorer,
    dataset: DataSet,
    pieces: Sequence[Piece],
    options: Mapping[str, object],
    earlier: Manifest | None,
) -> Manifest:
    """A model that the `earlier` job knew by its answers is known by them again."""
    counts = Counter(piece.source.file for piece in pieces)
    model, known = {}, earlier.model.get("answers", "") if earlier else ""
    if scorer.model.fingerprint is not None and not known:
        model = {"fingerprint": scorer.model.fingerprint}
    elif pieces:
        code = _code_of(scorer.model)
        model = {} if code is None else {"code": _digest(code)}
        answers = _answers(job, scorer, pieces)
        # The release that began the job may not have known the model's classes.
        model["answers"] = (
            known if known == _digest([None, *answers]) else _digest([scorer.classes, *answers])
        )
    with ThreadPoolExecutor(8) as pool:  # object storage is slow to open a file
        digests = list(pool.map(File.digest, dataset.files))
        named = [_digest(list(pool.map(_identity, files))) for files in _named_files(pieces)]
    return Manifest(
        model=model,
        options=json.loads(json.dumps(options, default=_plain)),
        inputs=[
            InputFile(file.path, file.size, file.modified, counts[file], digest)
            for file, digest in zip(dataset.files, digests, strict=True)
        ],
        named_files=_digest(named) if named else None,
    )


def _named_files(pieces: Sequence[Piece]) -> Iterator[Iterator[File]]:
    """Those of each batch."""
    for part in (piece.source for piece in pieces):
        if part.paths:
            yield from (part.paths.files(batch, part.file) for batch in part.batches([part.paths.name]))


def _identity(file: File) -> tuple[object, ...]:
    return file.path, file.size, file.modified, file.size <= MAX_FILE_BYTES and file.digest()


def _code_of(model: object) -> str | None:
    """All of the file that was named as the model. Any other file may also hold the call that resumes."""
    own = users_object(model)
    own = own if inspect.isroutine(own) else type(own)
    module = getattr(own, "__module__", None) or ""
    if module.startswith("rowcall."):  # a backend's code changes with each release
        return None
    with suppress(OSError, TypeError, KeyError):
        if module.startswith(FILE_MODULE):
            return Path(str(sys.modules[module].__file__)).read_text("latin-1")
        return inspect.getsource(own)
    return ""


def _answers(job: Job[Any, Any], scorer: Scorer, pieces: Sequence[Piece]) -> list[object]:
    """Each row runs alone, because the last bits of an answer may depend on its batch."""
    batches = (batch for piece in pieces for batch in piece.batches(job.columns))
    rows = (replace(batch.slice(row, row + 1), done=1) for batch in batches for row in range(len(batch)))
    with closing(batches):
        scored = [one for row in islice(rows, SAMPLE_ROWS) for one in scorer.score([row], job.feed)]
    return [[group.outputs for group in one.groups] for one in scored]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
