"""The option `example`, given as a file."""

import zipfile
from pathlib import Path
from typing import TypeGuard

import numpy as np

from rowcall.errors import InvalidInput, Option, needs_extra

_SUFFIXES = ".parquet", ".npy", ".npz"


def is_example_file(example: object) -> TypeGuard[str | Path]:
    """Any other string is a value, for a function that takes one text."""
    return isinstance(example, Path) or (isinstance(example, str) and example.lower().endswith(_SUFFIXES))


def read_example(path: Path) -> object:
    try:
        if path.suffix.lower() == ".parquet":  # an estimator wants its columns' pandas types
            with needs_extra("sklearn", "An example in Parquet"):
                import pandas

            return pandas.read_parquet(path)
        loaded = np.load(path)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        problem = f": expected .parquet, or a .npy or .npz file of plain arrays, got {path}"
        # Of any other file, NumPy says that it is a pickle.
        cause = f": {error}" * (path.suffix.lower() in _SUFFIXES)
        raise InvalidInput(Option("example"), problem, cause) from None
