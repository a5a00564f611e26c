"""A detector whose ResNet was saved by timm, in transformers' own ResNet. timm would need torchvision."""

import re
from typing import Any

_SMALL = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_RESNETS: dict[object, dict[str, Any]] = {
    "resnet18": _SMALL | {"depths": [2, 2, 2, 2]},
    "resnet34": _SMALL | {"depths": [3, 4, 6, 3]},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
}
_DETECTORS = ("detr", "conditional_detr", "table-transformer")  # each reads all four stages
_WEIGHT = re.compile(
    r"(?P<before>.*backbone\.(conv_encoder\.)?model\.)(layer(?P<stage>\d)\.(?P<block>\d+)\.)?"
    r"(?P<kind>conv|bn|downsample\.)(?P<number>\d)(?P<after>\.\w+)"
)


def without_timm(config: dict[str, Any], weights: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The configuration and the weights of the same network. Any other model's stay as they are."""
    stated = config.get("backbone_config") or {}
    resnet = _RESNETS.get(stated.get("backbone") or config.get("backbone") or "resnet50")
    if (
        config.get("model_type") not in _DETECTORS
        or config.get("dilation")  # transformers' ResNet has none
        or not resnet
        or not any(map(_WEIGHT.fullmatch, weights))
    ):
        return config, weights
    channels = config.get("num_channels", 3)
    backbone = {"model_type": "resnet", "num_channels": channels, "out_indices": [1, 2, 3, 4], **resnet}
    others = {key: value for key, value in config.items() if "backbone" not in key}
    return others | {"backbone_config": backbone}, {_renamed(key): value for key, value in weights.items()}


def _renamed(key: str) -> str:
    if not (found := _WEIGHT.fullmatch(key)):
        return key
    kind, number = found["kind"], int(found["number"])
    place = "embedder.embedder"
    if found["stage"]:
        inner = "shortcut" if kind == "downsample." else f"layer.{number - 1}"
        place = f"encoder.stages.{int(found['stage']) - 1}.layers.{found['block']}.{inner}"
    layer = "convolution" if kind == "conv" or number == 0 else "normalization"
    return f"{found['before']}{place}.{layer}{found['after']}"
