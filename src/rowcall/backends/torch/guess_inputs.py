"""What a module shows of itself without an example. A trial run then confirms it."""

from typing import Any

import numpy as np
import torch

from rowcall.checks.made_up_rows import batches_of_ones
from rowcall.tensors import Tensors, TensorSpec


def inputs(module: Any, first_name: str, floats: np.dtype[Any]) -> list[TensorSpec]:
    """From a Hugging Face model's configuration, or else from the first layer."""
    main = getattr(module, "main_input_name", None)
    if main == "input_ids":
        has_types = getattr(module.config, "type_vocab_size", 0) > 1
        names = [main, "attention_mask", *["token_type_ids"] * has_types]
        return [TensorSpec(name, np.int64, (None, None)) for name in names]
    if main == "pixel_values":
        size = getattr(module.config, "image_size", None)
        sides = size if isinstance(size, list | tuple) else (size, size)
        return [TensorSpec(main, floats, (None, getattr(module.config, "num_channels", 3), *sides))]
    layer: Any = next(
        (m for m in module.modules() if next(m.parameters(recurse=False), None) is not None), None
    )
    if isinstance(layer, torch.nn.Linear):
        return [TensorSpec(first_name, floats, (None, layer.in_features))]
    if isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d):
        return [TensorSpec(first_name, floats, (None, layer.in_channels, *[None] * len(layer.kernel_size)))]
    return []


def trial_batches(module: Any, specs: list[TensorSpec]) -> list[Tensors]:
    """A free axis must outlast an image model's strides, and stay within a text model's positions."""
    if getattr(module, "main_input_name", None) != "input_ids":
        return batches_of_ones(specs, 64)
    batches = batches_of_ones(specs, 4)
    # The classifiers of BART and its relatives read the token that ends a text.
    end = getattr(module.config, "eos_token_id", None)
    if isinstance(end, int) and module.config.is_encoder_decoder:
        for batch in batches:
            batch["input_ids"][:, -1] = end
    return batches


def classes(module: Any) -> list[str] | None:
    if not hasattr(module, "main_input_name") or not type(module).__name__.endswith("Classification"):
        return None
    return [label for _, label in sorted(module.config.id2label.items())]
