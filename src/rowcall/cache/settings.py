"""What a user says about a cache."""

import os
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from rowcall.errors import InvalidInput, Option
from rowcall.models.config import ModelConfig
from rowcall.models.keywords import checks_keywords

SMALLEST = 1 << 19


@dataclass(frozen=True)
class Cache:
    """Where an engine keeps each row's result: in `folder`, or only in memory if that is None.

    `max_bytes` bounds the folder. Memory is bounded by it too, and by 256 MiB where there is a folder.
    `namespace` is part of every key. A model without a fingerprint needs one to be cached in a folder:
    change it whenever the model's answers change.
    """

    folder: str | os.PathLike[str] | None = None
    _: KW_ONLY
    max_bytes: int | None = None
    namespace: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike | None) or self.folder == "":
            raise InvalidInput(
                Option("cache"), f": expected a folder or a rowcall.Cache, got {self.folder!r}"
            )
        size = self.max_bytes
        if size is not None and not (isinstance(size, Real) and SMALLEST <= size < 2**46):
            raise InvalidInput(Option("max_bytes"), f": expected from 512 KiB to 64 TiB, got {size!r}")
        if not isinstance(self.namespace, str | None) or self.namespace == "":
            raise InvalidInput(Option("namespace"), f": expected some text, got {self.namespace!r}")


Cache.__init__ = checks_keywords(Cache.__init__)  # type: ignore[method-assign]


def cache_of(config: ModelConfig) -> Cache | None:
    if isinstance(config.cache, Cache | None):
        return config.cache
    return Cache(config.cache, max_bytes=config.cache_size, namespace=config.cache_namespace)  # type: ignore[arg-type]
