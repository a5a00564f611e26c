"""Another candidate, or the original, behind Pillow's draft mode, which decodes a JPEG at a smaller size."""

from importlib.metadata import version
from pathlib import Path

from rowcall.backends.images.model import ImageModel
from rowcall.models.model import Model, call
from rowcall.models.model_files import ModelFiles
from rowcall.models.wrapper import Composite
from rowcall.optimizers.candidates.candidate import Candidate, Runner
from rowcall.tensors import Tensors


def decodes_large_images(model: Model) -> bool:
    """Whether it makes its images smaller, so that detail which is never decoded is hardly missed."""
    if isinstance(model, ImageModel):
        return model.can_draft
    return isinstance(model, Composite) and decodes_large_images(model.parts[0])


class Draft(Candidate):
    level, draft_images = "fast", True

    def __init__(self, inner: Candidate | None) -> None:
        self._inner, self.name = inner, f"{inner.name}+draft" if inner else "draft"

    @property
    def exact_network(self) -> bool:
        return self._inner is None or self._inner.exact_network

    def applies(self, network: Model) -> bool:
        return self._inner is None or self._inner.applies(network)

    def unavailable(self, network: Model) -> str | None:
        return self._inner.unavailable(network) if self._inner else None

    def cannot_build(self, network: Model) -> str | None:
        return self._inner.cannot_build(network) if self._inner else None

    def runtime_version(self) -> str:
        return f"{self._inner and self._inner.runtime_version()}, Pillow {version('pillow')}"

    def build(self, network: Model, batch: Tensors, folder: Path) -> None:
        if self._inner:
            self._inner.build(network, batch, folder)

    def open(self, network: Model, files: ModelFiles, workers: int | None) -> Runner:
        return self._inner.open(network, files, workers) if self._inner else _Original(network)


class _Original(Runner):
    def __init__(self, network: Model) -> None:
        self._network, self.concurrency, self.thread_safe = network, network.concurrency, network.thread_safe

    def run(self, inputs: Tensors) -> Tensors:
        return call(self._network, inputs)
