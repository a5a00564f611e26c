"""A Hugging Face model with safetensors weights, built only from classes that transformers itself has."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rowcall.backends.torch.module import ModuleModel
from rowcall.backends.torch.timm_backbone import without_timm
from rowcall.errors import ModelError, needs_extra
from rowcall.models.config import ModelConfig
from rowcall.models.model import fingerprint_of
from rowcall.models.model_files import ModelFiles

with needs_extra("torch", "A model with safetensors weights"):
    import safetensors.torch
    import transformers

_TRAINING_ONLY = ("masked_spec_embed", "mask_token")  # what stands for the parts that training hides

# `_built` judges the missing weights itself. The report would advise the user to train the model.
logging.getLogger("transformers.modeling_utils").addFilter(
    lambda record: not re.search(r"LOAD REPORT\S* from: None", record.getMessage())
)

_READ_FIRST_TOKEN = tuple(
    f"{family}ForSequenceClassification"
    for family in ("Bert", "Camembert", "Electra", "Roberta", "XLMRoberta")
)


class TransformerModel(ModuleModel):
    """`source` is the weights' file or their index. A `headless` model ends at its last hidden state."""

    thread_safe = True

    def __init__(
        self, source: ModelFiles, config: dict[str, Any], options: ModelConfig, headless: bool
    ) -> None:
        self._recipe = source, config, options, headless
        module, size = read_module(source, config, headless)
        _skip_unread_tokens(module)
        super().__init__(module, options, own=True)
        self.traits = replace(self.traits, size_bytes=size, files=source.paths())
        self.fingerprint = fingerprint_of(source.whole_digest(), "hf", config, headless, self._device.kind)

    def __reduce__(self) -> tuple[object, ...]:
        return TransformerModel, self._recipe


def read_module(source: ModelFiles, config: dict[str, Any], headless: bool = False) -> tuple[Any, int]:
    """The module, on the CPU, and the size of its weights in bytes."""
    name = source.path.name
    shards = sorted(set(source.json(name)["weight_map"].values())) if name.endswith(".json") else [name]
    weights: dict[str, Any] = {}
    for shard in shards:
        try:
            weights |= safetensors.torch.load(source.read(shard))
        except safetensors.SafetensorError as error:
            raise ModelError(f"{source.path.parent / shard} is not a safetensors file: {error}") from None
    source.release()
    size = sum(weight.nbytes for weight in weights.values())
    return _built(*without_timm(config, weights), headless, source.path), size


def _built(config: dict[str, Any], weights: dict[str, Any], headless: bool, path: Path) -> Any:
    kind = config.get("model_type")
    (architecture, *_) = config.get("architectures") or [""]
    if kind is None:
        raise ModelError(
            f"{path.parent}: expected a model of transformers, got a config.json without a model_type. "
            "Load another library's model in Python and pass its module, or export it to ONNX"
        )
    if kind not in transformers.CONFIG_MAPPING or (architecture and not hasattr(transformers, architecture)):
        raise ModelError(
            f"{path.parent}: transformers {transformers.__version__} has no {architecture or kind}, and "
            "rowcall runs no code that comes with a model"
        )
    settings = transformers.CONFIG_MAPPING[kind].from_dict(without_kernels(config))
    settings.use_cache = False
    if architecture and (not headless or architecture.endswith("EncoderModel")):
        made = getattr(transformers, architecture)
    else:
        made = transformers.MODEL_MAPPING[type(settings)]
    transformers.logging.disable_progress_bar()
    try:
        module, report = made.from_pretrained(
            None, config=settings, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:
        raise ModelError(f"transformers cannot load {path}: {error}") from error
    # It would fill them with random numbers. An embedding does not read the pooler.
    unread = (*_TRAINING_ONLY, *["pooler"] * headless)
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in unread)):
        raise ModelError(f"{path} lacks {len(missing)} of {made.__name__}'s weights, such as {missing[0]!r}")
    if architecture.endswith("ForSequenceClassification") and getattr(settings, "pad_token_id", 0) is None:
        module.config.pad_token_id = -1  # no token has it. Without one, GPT-2 and its like refuse two rows
    return module


def _skip_unread_tokens(module: Any) -> None:
    """These classifiers read only the first token's last state, so the last layer need not finish the others.

    That is three quarters of a layer's work: an eighth of the whole, for a reranker of six layers.
    """
    config = module.config
    if type(module).__name__ in _READ_FIRST_TOKEN and not (
        config.output_hidden_states or config.chunk_size_feed_forward
    ):
        module.base_model.encoder.layer[-1].attention.output.register_forward_pre_hook(_first_token)


def _first_token(layer: Any, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(states[:, :1] for states in arguments)


def without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Some keys can name kernels, which transformers would download and run."""
    if "quantization_config" in config:
        raise ModelError("a model with a quantization_config needs kernels from elsewhere: load it yourself")
    return {
        key: without_kernels(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and "implementation" not in key
    }
