"""What every candidate is."""

from abc import ABC, abstractmethod
from pathlib import Path

from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.tensors import Tensors

ON_GPU = "it is for a CPU, and the model is on a GPU"
ON_CPU = "it is for a GPU, and the model is on the CPU"


class Runner(ABC):
    """A candidate that is ready to run."""

    concurrency: int
    thread_safe: bool

    def takes_shapes(self, inputs: Tensors) -> bool:
        return True

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors | None:
        """The network's outputs. It returns None, or raises, for values that it cannot run."""

    def close(self) -> None:  # noqa: B027
        """Free what it holds."""


class Candidate(ABC):
    """A way to run a network faster. It is pickled to other processes, so it holds only settings."""

    name: str
    level: str
    """The lowest level that tries it: "exact", or "fast" if it may change answers."""
    draft_images = False

    @property
    def exact_network(self) -> bool:
        """Whether the network's own outputs stay the same."""
        return self.level == "exact"

    @abstractmethod
    def applies(self, network: Model) -> bool:
        """Whether it is meant for this kind of network."""

    @abstractmethod
    def unavailable(self, network: Model) -> str | None:
        """Why it cannot run here."""

    def cannot_build(self, network: Model) -> str | None:
        """What building it needs, and running it does not."""
        return None

    @abstractmethod
    def runtime_version(self) -> str:
        """That of the library which computes its answers."""

    def build(self, network: Model, batch: Tensors, folder: Path) -> None:  # noqa: B027
        """Write the files that it runs from. This happens in a child process."""

    @abstractmethod
    def open(self, network: Model, files: ModelFiles, workers: int | None) -> Runner:
        """`workers` threads will share the CPUs."""
