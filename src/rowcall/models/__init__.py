"""The `Model` contract, its backends, `load`, and the row-independence check."""

from rowcall.models.loading import load
from rowcall.models.model import Model, Verdict, call

__all__ = ["Model", "Verdict", "call", "load"]
