"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from rowcall.cli.groups import ConfigFlags
from rowcall.cli.job_options import DataFlags
from rowcall.models.config import SEARCHED, CacheOptions, LoadOptions, ModelConfig
from rowcall.models.names import COLUMN

if TYPE_CHECKING:
    from rowcall.loading import Owned

MODEL_HELP = (
    "An .onnx, .pt2, .skops, .joblib or .pkl file, an XGBoost, LightGBM or CatBoost file, a split, MLflow "
    "or Hugging Face folder, any of these under a URI such as s3://, models:/NAME@ALIAS, hf://owner/repo, "
    "a server's URL, file.py:name or package.module:name. To judge stored predictions, column://NAME."
)
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
JobConfig = Annotated[ModelConfig, ConfigFlags("cache", CacheOptions, LoadOptions, "processes")]


def load_named(name: str, config: ModelConfig) -> "Owned":
    from rowcall.loading import Owned, open_model

    return Owned(open_model(name, config))


def load_for_job(
    name: str,
    config: ModelConfig,
    data: list[str],
    reading: DataFlags,
    label: str | None,
    by: list[str] | None = None,
) -> "Owned | str":
    """The model's faster forms are checked on the job's own rows."""
    if name.startswith(COLUMN):
        return name
    if config.optimize not in SEARCHED:
        return load_named(name, config)
    from rowcall.jobs.optimization import open_for_job
    from rowcall.loading import Owned

    keywords = reading.keywords()
    del keywords["on_error"]  # a bad row is left to the job
    return Owned(open_for_job(name, config, data, label=label, by=by, **keywords))
