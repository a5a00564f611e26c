"""The settings in sentence-transformers' files. One that rowcall does not follow is refused.

They are read as `SentenceTransformer.encode` applies them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from rowcall.errors import ModelError
from rowcall.models.model_files import ModelFiles
from rowcall.tensors import listed

_MODEL_FILE = "config_sentence_transformers.json"
# The first of these that holds anything describes the network. Early releases named it by its family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_STEPS = ("Transformer", "Pooling", "Normalize")
# The flags for pooling, in the order in which their results are joined, and the words that replaced them.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len",
    "pooling_mode_weightedmean_tokens": "weighted_mean",
    "pooling_mode_lasttoken": "last",
}
_WORDS = {"cls": "cls", "max": "max", "mean": "mean"}
_WORDS |= {"mean_sqrt_len_tokens": "mean_sqrt_len", "weightedmean": "weighted_mean", "lasttoken": "last"}

# What a file may hold. For each key: a type, a list of the values that are followed, or the keys within it.
# A key of type `object` changes nothing in the vectors of plain texts.
_CALL = {
    "max_length": int,
    "padding": [True, "longest", "max_length"],
    "truncation": [True, "longest_first", "only_first"],
}
_LOADING = {"trust_remote_code": object}  # sentence-transformers drops it too
_WEIGHTS = _LOADING | {"dtype": str, "torch_dtype": str}  # they are computed in float32, whatever is stored
_MEDIA = dict.fromkeys(("image", "audio", "video"), object)
_NETWORK = {
    "max_seq_length": int,
    "do_lower_case": bool,
    "transformer_task": ["feature-extraction"],
    "modality_config": {
        "text": {"method": ["forward"], "method_output_name": ["last_hidden_state"]},
        **_MEDIA,
    },
    "module_output_name": ["token_embeddings"],
    "processing_kwargs": {"common": _CALL, "text": _CALL, **_MEDIA},
    **dict.fromkeys(("tokenizer_args", "processor_kwargs"), _LOADING | {"model_max_length": int}),
    **dict.fromkeys(("model_args", "model_kwargs"), _WEIGHTS),
    **dict.fromkeys(("config_args", "config_kwargs"), _LOADING),
    **dict.fromkeys(("unpad_inputs", "backend"), object),
}
_MODEL = {
    "model_type": ["SentenceTransformer"],
    "prompts": dict,
    "default_prompt_name": str,
    "truncate_dim": int,
    **dict.fromkeys(("__version__", "requirements", "similarity_fn_name"), object),
}
_CROSS_NETWORK = _NETWORK | {
    "transformer_task": ["sequence-classification"],
    "modality_config": {"text": {"method": ["forward"], "method_output_name": ["logits"]}, **_MEDIA},
    "module_output_name": ["scores"],
    "processing_kwargs": dict.fromkeys(("common", "text"), _CALL | {"truncation": [True, "longest_first"]}),
}
_CROSS_MODEL = _MODEL | {"model_type": ["CrossEncoder"], "activation_fn": str, "keep_in_fp32_modules": object}
_POOLING = {
    **dict.fromkeys(("word_embedding_dimension", "embedding_dimension"), int),
    **dict.fromkeys((*_FLAGS, "include_prompt"), bool),
    "pooling_mode": str | list,
}
_NORMALIZE = dict.fromkeys(("module_input_name", "module_output_name"), ["sentence_embedding"])  # noqa: RUF024


@dataclass(frozen=True)
class SentenceConfig:
    limit: int | None  # tokens
    lower: bool
    prompt: str
    poolings: tuple[str, ...]  # none if the model ends at the tokens' states
    normalize: bool
    width: int | None  # the leading values that are kept
    prompts: Mapping[str, str]
    pools_prompt: bool


def is_cross_encoder(files: ModelFiles, config: dict[str, Any]) -> bool:
    """Whether sentence-transformers marked it so, or it has one label and states no `problem_type`."""
    if files.json(_MODEL_FILE, optional=True).get("model_type") == "CrossEncoder":
        return True
    marked = "sbert_ce_default_activation_function" in config or "sentence_transformers" in config
    one_label = (len(config.get("id2label") or ()) or config.get("num_labels")) == 1
    classifies = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    return classifies and (marked or (one_label and not config.get("problem_type")))


def read_activation(files: ModelFiles, config: dict[str, Any]) -> str:
    """What `CrossEncoder.predict` applies to a reranker's logit: "sigmoid" or "none"."""
    name = (
        files.json(_MODEL_FILE, optional=True).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if not (found := re.fullmatch(r"torch\.[\w.]+\.(Sigmoid|Identity)", str(name))):
        raise ModelError(f"expected the activation Sigmoid or Identity, got {name}")
    return "sigmoid" if found[1] == "Sigmoid" else "none"


def read_sentence_config(files: ModelFiles, *, cross_encoder: bool = False) -> SentenceConfig:
    """A folder without these files pools by the mean, and normalizes."""
    model = _read(files, _MODEL_FILE, _CROSS_MODEL if cross_encoder else _MODEL)
    followed = _CROSS_NETWORK if cross_encoder else _NETWORK
    networks = (_read(files, f"sentence_{family}_config.json", followed) for family in _FAMILIES)
    network: dict[str, Any] = next(filter(None, networks), {})
    prompts = {name: str(text or "") for name, text in model.get("prompts", {}).items()}
    prompt = prompts.get(model.get("default_prompt_name"), "")
    poolings, normalize, pools_prompt = ["mean"], True, True
    if steps := _steps(files):
        poolings, pools_prompt = (
            _pooling(files, steps["Pooling"], prompt) if "Pooling" in steps else ([], True)
        )
        if normalize := "Normalize" in steps:
            _read(files, steps["Normalize"], _NORMALIZE)
    lower, width = network.get("do_lower_case", False), model.get("truncate_dim")
    return SentenceConfig(
        _limit(network), lower, prompt, tuple(poolings), normalize, width, prompts, pools_prompt
    )


def _limit(network: dict[str, Any]) -> int | None:
    call = network.get("processing_kwargs", {})
    tokenizer = network.get("tokenizer_args", network.get("processor_kwargs", {}))
    limits = [call.get(part, {}).get("max_length") for part in ("common", "text")]
    return next(
        filter(None, [*limits, tokenizer.get("model_max_length"), network.get("max_seq_length")]), None
    )


def _steps(files: ModelFiles) -> dict[str, str]:
    """The file of each step's settings, by the step's kind."""
    steps = files.json("modules.json", optional=True, kind=list)
    where = files.path.parent / "modules.json"
    if not all(isinstance(step, dict) for step in steps):
        raise ModelError(f"{where}: expected a list of steps, got {steps!r:.80}")
    types = [str(step.get("type")) for step in steps]
    kinds = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in types]
    if others := [kind for kind in kinds if kind not in _STEPS]:
        raise ModelError(f"{where}: rowcall cannot run the steps {listed(others)}")
    if tuple(kinds) != _STEPS[: len(kinds)]:
        raise ModelError(f"{where}: expected the steps {listed(_STEPS)} in this order, got {listed(kinds)}")
    folders = [PurePosixPath(step.get("path") or "") for step in steps]
    if folders and folders[0].parts:
        raise ModelError(f"{where}: expected the network beside this file, got one in {folders[0]}")
    return {kind: str(folder / "config.json") for kind, folder in zip(kinds, folders, strict=True)}


def _pooling(files: ModelFiles, name: str, prompt: str) -> tuple[list[str], bool]:
    """The kinds of pooling, and whether they include a prompt's tokens."""
    settings, where = _read(files, name, _POOLING, optional=False), files.path.parent / name
    pools_prompt = settings.get("include_prompt", True)
    if prompt and not pools_prompt:
        raise ModelError(f"{where}: rowcall cannot leave the prompt out of the pooling")
    if not (mode := settings.get("pooling_mode")):
        return [pooling for flag, pooling in _FLAGS.items() if settings.get(flag)] or ["mean"], pools_prompt
    words = [mode] if isinstance(mode, str) else list(map(str, mode))
    if not set(words) <= _WORDS.keys():
        raise ModelError(f"{where}: expected a pooling of {listed(_WORDS)}, got {mode}")
    return [_WORDS[word] for word in words], pools_prompt


def _read(
    files: ModelFiles, name: str, followed: Mapping[str, Any], *, optional: bool = True
) -> dict[str, Any]:
    return _checked(
        files.json(name, optional=optional), followed, f"{files.path.parent / name}: rowcall cannot follow "
    )


def _checked(settings: dict[str, Any], followed: Mapping[str, Any], refusal: str) -> dict[str, Any]:
    """The settings without their nulls, which stand for defaults."""
    kept = {key: value for key, value in settings.items() if value is not None}
    for key, value in kept.items():
        rule = followed.get(key, [])
        if isinstance(rule, dict) and isinstance(value, dict):
            kept[key] = _checked(value, rule, f"{refusal}{key}.")
        elif not (
            value in rule
            if isinstance(rule, list)
            else not isinstance(rule, dict) and isinstance(value, rule)
        ):
            raise ModelError(
                f"{refusal}{key} = {value!r:.80}, so its answers would differ from the original's"
            )
    return kept
