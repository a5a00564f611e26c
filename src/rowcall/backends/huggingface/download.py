"""A repository on the hub as a folder whose files arrive when they are first read."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from rowcall.backends.huggingface.folder import GRAPHS, open_folder
from rowcall.errors import InvalidInput, ModelError, needs_extra
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.multi_device import on_each_device
from rowcall.models.names import HUB

with needs_extra("text", "A model from the hub"):
    import huggingface_hub as hub
    from huggingface_hub.utils import tqdm

_WEIGHTS = (*GRAPHS, ".safetensors", ".safetensors.index.json")


def load(address: str, config: ModelConfig) -> Model:
    repo = Repository(address)
    make = partial(open_folder, repo.folder, title=address, weights=repo.file, fetch=repo.fetch)
    return on_each_device(make, config)


def parse_address(address: str) -> tuple[str, str | None, str | None]:
    """The repository, the file and the revision, in the hub's own forms or with the revision last."""
    try:
        uri = hub.parse_hf_uri(address)
    except ValueError as error:
        raise InvalidInput(f"expected hf://OWNER/REPO[@REVISION][/FILE], got {address}: {error}") from None
    if uri.type != "model":
        raise InvalidInput(f"expected a model's repository, got the {uri.type} {address}")
    file, revision = uri.path_in_repo, uri.revision
    if revision is None:
        file, _, revision = file.partition("@")
    elif address.startswith(HUB) and file and not PurePosixPath(file).suffix[1:].isalpha():
        file, revision = "", f"{revision}/{file}"  # a branch with a slash in its name
    if file and not file.endswith(_WEIGHTS):
        raise InvalidInput(
            f"expected an .onnx, .ort or .safetensors file, which holds no code, got {address}"
        )
    return uri.id, file or None, revision or None


class Repository:
    """Every file comes from one commit, even if the branch moves meanwhile.

    The client keeps the commit's list of files. So even offline, a file that was never downloaded is not
    taken for one that does not exist.
    """

    def __init__(self, address: str) -> None:
        self._address, (self._repo, self.file, revision) = address, parse_address(address)
        with self._explained():
            small = ["config.json", ".gitattributes"]
            self.folder = Path(
                hub.snapshot_download(self._repo, revision=revision, allow_patterns=small, tqdm_class=_Silent)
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
