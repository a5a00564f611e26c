"""A repository on the hub as a folder whose files arrive when they are first read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rowcall.backends.huggingface.folder import open_folder
from rowcall.errors import InvalidInput, ModelError, needs_extra
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.wrappers import on_each_device

with needs_extra("text", "A model from the hub"):
    import huggingface_hub as hub
    from huggingface_hub.utils import tqdm

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:/(?P<file>[^@]*))?(?:@(?P<revision>.+))?")


def load(address: str, config: ModelConfig) -> Model:
    repo = Repository(address)
    make = partial(open_folder, repo.folder, title=address, weights=repo.file, fetch=repo.fetch)
    return on_each_device(make, config)


class Repository:
    """Every file comes from one commit, even if the branch moves meanwhile.

    The client keeps the commit's list of files. So even offline, a file that was never downloaded is not
    taken for one that does not exist.
    """

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if match is None:
            raise InvalidInput(f"expected hf://OWNER/REPO[/FILE][@REVISION], got {address}")
        self._address, self._repo, self.file = address, match["repo"], match["file"] or None
        if self.file and not self.file.endswith((".onnx", ".safetensors", ".safetensors.index.json")):
            raise InvalidInput(f"expected an .onnx or .safetensors file, which holds no code, got {address}")
        with self._explained():
            small = ["config.json", ".gitattributes"]
            self.folder = Path(
                hub.snapshot_download(
                    self._repo, revision=match["revision"], allow_patterns=small, tqdm_class=_Silent
                )
            )
            self._names = {
                file.path for file in hub.get_cached_repo_tree(self._repo, revision=self.folder.name)
            }
        if self.file and self.file not in self._names:
            raise ModelError(f"cannot load {address}: the repository has no {self.file}")

    def fetch(self, path: Path) -> None:
        """Download the file, with a progress bar, if the repository has it."""
        name = path.relative_to(self.folder).as_posix()
        if name in self._names and not path.exists():
            with self._explained():
                hub.hf_hub_download(self._repo, name, revision=self.folder.name)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ModelError(f"cannot download {self._address}: {' '.join(str(error).split())}") from error


class _Silent(tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
