"""The `Model` contract, its backends, `load`, and the row-independence check."""

from rowcall.models.contract import Model, Verdict, call
from rowcall.models.loading import load

__all__ = ["Model", "Verdict", "call", "load"]
