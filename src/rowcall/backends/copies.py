"""A remote model's files on this machine."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rowcall.errors import RowcallError
from rowcall.models.model import Model

_copies: dict[int, "Copy"] = {}  # by the id of each living model that was loaded from one


class Copy:
    """A private folder. It is removed once neither a model nor anyone else holds it, or else at exit."""

    def __init__(self, shown: str) -> None:
        """Messages call the folder `shown`."""
        self.folder = self.path = Path(tempfile.mkdtemp(prefix="rowcall-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._shown, self._files = shown, list[Path]()

    @property
    def is_whole(self) -> bool:
        """A cleaner of the temporary folder may have removed some of the files."""
        return all(map(Path.exists, self._files))

    def open(self, path: Path, open_model: Callable[[object], Model]) -> Model:
        """Load the model at `path`, which lies in the folder."""
        model = open_model(path)
        self.path, self._files = path, list(self.folder.rglob("*"))
        model.traits = replace(model.traits, files=())  # the copy is not worth watching
        _copies[id(model)] = self
        weakref.finalize(model, _copies.pop, id(model), None)
        return model

    def spelled(self, text: str) -> str:
        return text.replace(str(self.folder), self._shown)


def copy_of(model: Model) -> Copy | None:
    return _copies.get(id(model))


@contextmanager
def new_copy(uri: str) -> Iterator[Copy]:
    """Around a download and its first load. The folder stands for the one that holds `uri`."""
    copy = Copy(uri.rstrip("/").rpartition("/")[0])
    try:
        yield copy
    except BaseException as error:
        copy.remove()
        if not isinstance(error, RowcallError):
            raise
        parts = (copy.spelled(part) if isinstance(part, str) else part for part in error.parts)
        raise type(error)(*parts) from error.__cause__
