"""What a `preprocessor_config.json` asks for."""

import re
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from rowcall.backends.images.preparation import BICUBIC, BILINEAR, Preparation, Size, Steps, not_too_thin
from rowcall.errors import ModelError
from rowcall.tensors import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_COMMON = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": BICUBIC,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CROPPED = {"default_to_square": False, "do_center_crop": True}
_MOBILENET = _CROPPED | {"size": 256, "resample": BILINEAR}
_CLIP = _CROPPED | {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
#: The processors that rowcall does itself, with what each assumes where its file is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": BILINEAR},
    "Beit": {},
    "DeiT": {"size": 256, "do_center_crop": True},
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": {"size": {"height": 224, "width": 224}, "default_to_square": False},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
}
# Beside `_COMMON`, the keys that are followed or change no pixel. Any other is left to transformers.
_KNOWN = {
    *("crop_pct", "image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb"),
    *("do_reduce_labels", "reduce_labels", "data_format", "disable_grouping", "return_tensors", "device"),
}
#: By model type, for a file that does not name its processor.
PROCESSORS = {
    **dict.fromkeys(("vit", "vit_mae", "vit_msn", "swin", "swinv2"), "ViT"),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2", "cvt"), "ConvNext"),
    **dict.fromkeys(("bit", "dinov2", "focalnet"), "Bit"),
    "beit": "Beit",
    "deit": "DeiT",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
}


def read_preparation(settings: dict[str, Any], model_type: str) -> Preparation:
    """Raises `ModelError` if neither rowcall nor transformers has the processor."""
    named = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    name = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(named)) or PROCESSORS.get(model_type, "")
    if name in DEFAULTS:
        try:
            return _steps(name, _COMMON | DEFAULTS[name] | settings)
        except (KeyError, TypeError, ValueError):
            pass  # an unusual setting is left to transformers
    if not name or not find_spec("transformers"):
        raise ModelError(f"its processor, {named or 'which is not named'}, needs transformers")
    return TransformersProcessor(f"{name}ImageProcessorPil", settings)


def _steps(name: str, settings: dict[str, Any]) -> Steps:
    if any(settings[key] for key in settings.keys() - _COMMON.keys() - _KNOWN if not key.startswith("_")):
        raise ValueError
    square = settings["default_to_square"]
    size = _size(settings["size"], square) if settings["do_resize"] else None
    crop = _size(settings["crop_size"], True) if settings["do_center_crop"] else None
    if name == "ConvNext" and size:  # from 384 pixels up, it was trained without a crop
        if crop or not isinstance(size, int):
            raise ValueError
        size, crop = (int(size / settings["crop_pct"]), (size, size)) if size < 384 else ((size, size), None)
    if isinstance(crop, int):
        raise ValueError
    mean, std = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    return Steps(
        size=size,
        resample=int(settings["resample"]),
        crop=crop,
        scale=float(settings["rescale_factor"]) if settings["do_rescale"] else 1.0,
        mean=tuple(np.broadcast_to(mean, 3).astype(float).tolist()),
        std=tuple(np.broadcast_to(std, 3).astype(float).tolist()),
    )


def _size(value: Any, square: bool) -> int | Size:
    if isinstance(value, int):
        return (value, value) if square else value
    if isinstance(value, dict):
        given = {key: int(length) for key, length in value.items() if length is not None}
        if given.keys() == {"shortest_edge"}:
            return given["shortest_edge"]
        value = given.pop("height"), given.pop("width"), *given
    height, width = value
    return int(height), int(width)


class TransformersProcessor:
    """Any other processor that transformers has, in the form that needs no torchvision."""

    side = None

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        import transformers

        if name not in dir(transformers):
            raise ModelError(f"transformers has no {name}, and rowcall runs no code that comes with a model")
        self._name, self._settings = name, settings

    def facts(self) -> object:
        return self._name, self._settings, version("transformers")

    def __call__(self, image: "Image") -> Array:
        return np.asarray(self._processor(not_too_thin(image), return_tensors="np")["pixel_values"][0])

    @cached_property
    def _processor(self) -> Any:
        import transformers

        return getattr(transformers, self._name).from_dict(dict(self._settings))
