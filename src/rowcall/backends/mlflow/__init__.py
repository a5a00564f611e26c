"""MLflow's model folders, and the URIs of its registry and its runs."""

import os

from rowcall.errors import needs_extra

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
with needs_extra("mlflow", "An MLflow model"):
    import mlflow  # noqa: F401
    import pandas  # noqa: F401
