"""Run a trained model over rows: in a process, behind a port, over files or on Spark."""

import importlib
import os
from typing import TYPE_CHECKING

from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, ModelError, Overloaded, RowcallError

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "DeadlineExceeded",
    "Engine",
    "EngineClosed",
    "InvalidInput",
    "Metric",
    "Model",
    "ModelError",
    "Overloaded",
    "Report",
    "RowcallError",
    "Signature",
    "TensorSpec",
    "Traits",
    "compare",
    "evaluate",
    "joint",
    "load",
    "optimize",
    "predict",
    "split",
]

# Imported on first use, so that `import rowcall` and `rowcall --help` do not pay for NumPy.
_HOMES = {
    "Cache": "rowcall.cache",
    "Engine": "rowcall.engine",
    "Metric": "rowcall.metrics",
    "Model": "rowcall.models.model",
    "Report": "rowcall.metrics",
    "Signature": "rowcall.tensors",
    "TensorSpec": "rowcall.tensors",
    "Traits": "rowcall.models.traits",
    "compare": "rowcall.jobs.comparison",
    "evaluate": "rowcall.jobs.evaluation",
    "joint": "rowcall.data.joint",
    "load": "rowcall.loading",
    "optimize": "rowcall.jobs.optimization",
    "predict": "rowcall.jobs.prediction",
    "split": "rowcall.splitting",
}

if TYPE_CHECKING:
    from rowcall import graph as graph
    from rowcall import spark as spark
    from rowcall.cache import Cache
    from rowcall.data.joint import joint
    from rowcall.engine import Engine
    from rowcall.jobs.comparison import compare
    from rowcall.jobs.evaluation import evaluate
    from rowcall.jobs.optimization import optimize
    from rowcall.jobs.prediction import predict
    from rowcall.loading import load
    from rowcall.metrics import Metric, Report
    from rowcall.models.model import Model
    from rowcall.models.traits import Traits
    from rowcall.splitting import split
    from rowcall.tensors import Signature, TensorSpec
else:

    def __getattr__(name: str) -> object:
        if name in ("graph", "spark"):  # one is slow to import and one an extra: `import *` loads neither
            return importlib.import_module(f"rowcall.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'rowcall' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
