"""ONNX's operator cases, from its own package."""

import importlib
import pkgutil
import warnings
from functools import cache

from onnx.backend.test.case import node

MODULES = [m.name for m in pkgutil.walk_packages(node.__path__, f"{node.__name__}.") if not m.ispkg]


@cache
def cases_of(module):
    """Importing a module computes its cases, once in a process: so every test must come through here."""
    before = len(node._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(module)
    return node._NodeTestCases[before:]
