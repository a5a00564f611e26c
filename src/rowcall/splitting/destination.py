"""The folder that a split is written to. It gets a whole, checked split, or stays as it was."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rowcall.backends.pipeline import plan as plans
from rowcall.errors import InvalidInput, ModelError, RowcallError
from rowcall.file_modes import keep_access
from rowcall.models.names import PLAN

DRAWING = "plan.svg"
_DRAFT = ".rowcall-split-"


@contextmanager
def drafted(target: Path) -> Iterator[tuple[Path, Path]]:
    """A folder whose files become the target's if all goes well, and one for scratch."""
    try:
        _replaceable(target)
        # On the target's own file system, which may be a mounted volume.
        home = next(path for path in (target.resolve(), *target.resolve().parents) if path.exists())
        with TemporaryDirectory(prefix=_DRAFT, dir=home) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft, Path(scratch)
            _publish(draft, target.resolve())
    except OSError as error:
        raise RowcallError(f"cannot write {target}: {error.strerror or error}") from None


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _publish(draft: Path, target: Path) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(target)
        return
    old, new = _replaceable(target), os.listdir(draft)
    # The plan goes last. Until then the old one refuses the new files, by their digests.
    for name in sorted(new, key=lambda name: name == PLAN):
        keep_access(target / name, draft / name)
        (draft / name).replace(target / name)
    for name in old.difference(new):
        (target / name).unlink()


def _replaceable(target: Path) -> set[str]:
    """The files in it, which must all be as an earlier split wrote them."""
    if not target.exists():
        return set()
    if not target.is_dir():
        raise InvalidInput(f"{target} is a file: expected a folder to write the stages to")
    names = {name for name in os.listdir(target) if not name.startswith(_DRAFT)}
    ours: set[str] = set()
    if PLAN in names:
        try:
            stages = plans.read(target).stages
        except ModelError:
            stages = []
        if any(stage.device != "cpu" or stage.timeout for stage in stages):
            raise InvalidInput(f"{target / PLAN} places its stages, which would be lost: choose a new folder")
        digests = {name: value for stage in stages for name, value in stage.sha256.items() if name in names}
        ours = {name for name, value in digests.items() if digest(target / name) == value}
        ours |= {PLAN, DRAWING} if stages else set()
    if others := sorted(names - ours):
        raise InvalidInput(
            f"{target} holds {others[0]!r}, which `rowcall split` did not write as it is: choose a new or "
            "empty folder"
        )
    return names
