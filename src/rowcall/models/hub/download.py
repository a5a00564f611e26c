"""A repository on the hub as a folder whose files arrive when they are first read."""

import re
from pathlib import Path

from rowcall.errors import InvalidInput, ModelError, needs_extra

with needs_extra("text", "A model from the hub"):
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:/(?P<file>[^@]*))?(?:@(?P<revision>.+))?")


class Repository:
    """Every file comes from one commit, even if the branch moves meanwhile."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if match is None or ".." in (match["file"] or "").split("/"):
            raise InvalidInput(f"expected hf://OWNER/REPO[/FILE][@REVISION], got {address}")
        self._address, self._repo, self._revision = address, match["repo"], match["revision"]
        self.file = match["file"] or None
        if self.file and not self.file.endswith((".onnx", ".safetensors", ".safetensors.index.json")):
            raise InvalidInput(f"expected an .onnx or .safetensors file, which holds no code, got {address}")
        first = self.file or "config.json"
        if (path := self._download(first)) is None:
            raise ModelError(f"cannot load {address}: the repository has no {first}")
        self.folder = path.parents[first.count("/")]
        self._revision = self.folder.name

    def fetch(self, path: Path) -> None:
        """Download the file, if the repository has it."""
        if not path.exists():
            self._download(path.relative_to(self.folder).as_posix())

    def _download(self, name: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(self._repo, name, revision=self._revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # Offline, the client remembers which files a commit lacks.
            known = getattr(self, "folder", None) and huggingface_hub.try_to_load_from_cache(
                self._repo, name, revision=self._revision
            )
            if known is huggingface_hub._CACHED_NO_EXIST:
                return None
            cause = " ".join(str(error).split())
            raise ModelError(f"cannot download {name} of {self._address}: {cause}") from error
