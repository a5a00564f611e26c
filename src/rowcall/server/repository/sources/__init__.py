"""The places that list versions. Each kind is one row, and none is imported until it is needed."""

import os
import pkgutil
from collections.abc import Callable

from rowcall.models.names import MLFLOW_URI, STORAGE_URI
from rowcall.server.repository.sources.lister import Lister, Place

# Whether a location may be of this kind, and the module whose `lister_for` knows.
_KINDS: list[tuple[Callable[[str], object], str]] = [
    (MLFLOW_URI.match, "registry"),
    (STORAGE_URI.match, "bucket"),
    (os.path.isdir, "folder"),
]


def lister_for(place: Place) -> Lister | None:
    """None if the place is a single model."""
    for recognises, module in _KINDS:
        if recognises(place.location):
            lister: Lister | None = pkgutil.resolve_name(f"{__name__}.{module}:lister_for")(place)
            return lister
    return None
