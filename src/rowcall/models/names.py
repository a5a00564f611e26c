"""What the text that names a model stands for."""

import os
import re
from pathlib import Path

HUB = "hf://"
COLUMN = "column://"
HUB_ADDRESS = re.compile(r"hf://|https://(huggingface\.co|hf\.co)/")  # the second is a page of the hub
MLFLOW_URI = re.compile(r"(models|runs):/")
URL = re.compile(rf"\w+://|{MLFLOW_URI.pattern}")
STORAGE_URI = re.compile(r"(s3|gs|gcs|abfss?|hdfs|viewfs|file)://")  # the schemes that pyarrow opens
PLAN = "plan.json"
MLMODEL = "MLmodel"
_PYTHON_NAME = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<name>\w+(\.\w+)*)")


def python_name(source: str) -> re.Match[str] | None:
    """Its `module` and `name`, if `source` names Python code. A URL or an existing path never does."""
    return None if URL.match(source) or os.path.exists(source) else _PYTHON_NAME.fullmatch(source)


def is_hub_folder(path: Path) -> bool:
    """A `config.json` alone may be anyone's."""
    others = ("tokenizer.json", "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    return (path / "config.json").is_file() and any((path / name).is_file() for name in others)
