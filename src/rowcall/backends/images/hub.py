"""The image classifiers and encoders of Hugging Face."""

import logging
from functools import partial
from typing import Any

from rowcall.backends.huggingface.heads import Classifier
from rowcall.backends.images.head import STATES, Head
from rowcall.backends.images.model import ImageModel
from rowcall.backends.images.processor_config import read_preparation
from rowcall.errors import ModelError
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.models.with_method import WithMethod
from rowcall.tensors.methods import RAW

log = logging.getLogger("rowcall")

_CLASS_TOKEN_FIRST = ("vit", "dinov2", "dinov2_with_registers")


def with_images(network: Model, files: ModelFiles, config: dict[str, Any], title: str) -> Model:
    """The network with a raw method, if it classifies or encodes images. Otherwise it stays as it is."""
    if [spec.name for spec in network.signature.inputs] != ["pixel_values"]:
        return network
    if (head := _head(config, {spec.name for spec in network.signature.outputs})) is None:
        return network
    try:
        if (settings := _settings(files)) is None:
            return network
        preparation = read_preparation(settings, config.get("model_type", ""))
    except ModelError as error:
        log.warning("%s takes tensors but no image files: %s", title, error)
        return network
    return WithMethod(network, RAW, partial(ImageModel, title, preparation, head, files.paths()))


def _settings(files: ModelFiles) -> Any:
    """A processor of images and texts saves them inside its own file, which transformers reads first."""
    if isinstance(nested := files.json("processor_config.json", optional=True).get("image_processor"), dict):
        return nested
    return files.json("preprocessor_config.json") if files.has("preprocessor_config.json") else None


def _head(config: dict[str, Any], outputs: set[str]) -> Head | None:
    (architecture, *_) = config.get("architectures") or ["Model"]
    if "ForImageClassification" in architecture:
        return Head("logits", Classifier.read(config)) if "logits" in outputs else None
    if not architecture.endswith(("Model", "WithProjection")):
        return None
    names = ["image_embeds", "pooler_output", *[STATES] * (config.get("model_type") in _CLASS_TOKEN_FIRST)]
    return next((Head(name) for name in names if name in outputs), None)
