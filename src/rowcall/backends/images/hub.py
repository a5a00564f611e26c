"""The image classifiers and encoders of Hugging Face."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowcall.backends.huggingface.heads import Classifier
from rowcall.backends.images.model import ImageForm
from rowcall.backends.images.processor_config import read_preparation
from rowcall.errors import ModelError
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.models.with_method import WithMethod
from rowcall.tensors import Signature, Tensors, TensorSpec
from rowcall.tensors.methods import RAW

log = logging.getLogger("rowcall")

_STATES = "last_hidden_state"
_CLASS_TOKEN_FIRST = ("vit", "dinov2", "dinov2_with_registers")


@dataclass(frozen=True)
class Head:
    """A label and scores from the logits, or else an embedding from the output that it `reads`."""

    reads: str
    classifier: Classifier | None = None

    @property
    def classes(self) -> Sequence[str] | None:
        return self.classifier.classes if self.classifier else None

    def outputs(self, network: Signature) -> list[TensorSpec]:
        if self.classes:
            return [TensorSpec("label", str, [None]), TensorSpec("scores", "f4", [None, len(self.classes)])]
        (shape,) = [spec.shape or (None, None) for spec in network.outputs if spec.name == self.reads]
        return [TensorSpec("embedding", "f4", [None, shape[-1 if self.reads == _STATES else 1]])]

    def __call__(self, outputs: Tensors) -> Tensors:
        values = outputs[self.reads]
        if self.classifier:
            return self.classifier(values, np.empty(0))
        values = values[:, 0] if self.reads == _STATES else values.reshape(len(values), -1)
        return {"embedding": values.astype(np.float32)}


def with_images(network: Model, files: ModelFiles, config: dict[str, Any], title: str) -> Model:
    """The network with a raw signature, if it classifies or encodes images. Otherwise it stays as it is."""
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
    return WithMethod(network, RAW, ImageForm(title, preparation, head, files.paths()))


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
    names = ["image_embeds", "pooler_output", *[_STATES] * (config.get("model_type") in _CLASS_TOKEN_FIRST)]
    return next((Head(name) for name in names if name in outputs), None)
