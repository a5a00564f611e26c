"""From a network's output to what a user wants of a text: an embedding, or a label and scores."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rowcall.errors import ModelError
from rowcall.models.config import POOLINGS, ModelConfig
from rowcall.models.model_files import ModelFiles
from rowcall.tensors import Array, Tensors, listed

# The names in sentence-transformers' files: its flags in the order in which it joins them, then its words.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len",
    "pooling_mode_weightedmean_tokens": "weighted_mean",
    "pooling_mode_lasttoken": "last",
}
_WORDS = {"mean_sqrt_len_tokens": "mean_sqrt_len", "weightedmean": "weighted_mean", "lasttoken": "last"}


@dataclass(frozen=True)
class Embedder:
    poolings: tuple[str, ...]
    normalize: bool
    width: int | None  # the leading values that are kept
    reads: ClassVar = ("last_hidden_state", "token_embeddings")
    classes: ClassVar = None

    @classmethod
    def read(cls, files: ModelFiles, options: ModelConfig) -> "Embedder":
        poolings, normalize = ["mean"], True
        if steps := files.json("modules.json", optional=True, kind=list):
            kinds = {step.get("type", "").rpartition(".")[2]: step.get("path", "") for step in steps}
            if others := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Normalize")]:
                raise ModelError(f"{files.path.parent}: rowcall cannot run the steps {listed(others)}")
            normalize = "Normalize" in kinds
            if "Pooling" in kinds:
                poolings = _poolings(files, f"{kinds['Pooling']}/config.json")
        return cls(
            (options.pooling,) if options.pooling else tuple(poolings),
            normalize if options.normalize is None else options.normalize,
            files.json("config_sentence_transformers.json", optional=True).get("truncate_dim"),
        )

    def __call__(self, states: Array, lengths: Array) -> Tensors:
        """Each row's tokens come first in `states`, and padding after them."""
        states = states.astype(np.float32, copy=False)
        rows = [
            np.concatenate([_pooled(pooling, row[:length]) for pooling in self.poolings])
            for row, length in zip(states, lengths, strict=True)
        ]
        vectors = np.stack(rows)
        if self.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return {"embedding": vectors[:, : self.width]}


@dataclass(frozen=True)
class Classifier:
    classes: tuple[str, ...]
    activation: str  # as transformers' own pipeline chooses it
    reads: ClassVar = ("logits",)

    @classmethod
    def read(cls, config: dict[str, Any]) -> "Classifier":
        names = config.get("id2label") or {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
        classes = tuple(str(names[key]) for key in sorted(names, key=int))
        problem = config.get("problem_type")
        if problem == "regression":
            return cls(classes, "none")
        return cls(
            classes, "sigmoid" if problem == "multi_label_classification" or len(classes) == 1 else "softmax"
        )

    def __call__(self, logits: Array, lengths: Array) -> Tensors:
        if logits.shape[1:] != (len(self.classes),):
            raise ModelError(
                f"config.json names {len(self.classes)} labels, for logits of shape {logits.shape}"
            )
        scores = logits.astype(np.float32)
        if self.activation == "sigmoid":
            scores = np.exp(-np.logaddexp(np.float32(0), -scores))
        elif self.activation == "softmax":
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        return {"label": np.array(self.classes, object)[logits.argmax(axis=1)], "scores": scores}


def _poolings(files: ModelFiles, name: str) -> list[str]:
    settings = files.json(name)
    words = settings.get("pooling_mode") or [word for flag, word in _FLAGS.items() if settings.get(flag)]
    poolings = [_WORDS.get(word, word) for word in ([words] if isinstance(words, str) else words)]
    if not poolings or not set(poolings) <= set(POOLINGS):
        raise ModelError(f"{files.path.parent / name}: expected a pooling of {listed(POOLINGS)}, got {words}")
    prompts = files.json("config_sentence_transformers.json", optional=True)
    if not settings.get("include_prompt", True) and prompts.get("default_prompt_name"):
        raise ModelError(f"{files.path.parent / name}: rowcall cannot leave the prompt out of the pooling")
    return poolings


def _pooled(pooling: str, tokens: Array) -> Any:
    if pooling in ("cls", "last"):
        return tokens[0 if pooling == "cls" else -1]
    if pooling == "max":
        return tokens.max(axis=0)
    if pooling == "weighted_mean":
        return np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1, dtype=np.float32))
    return tokens.sum(axis=0) / (len(tokens) if pooling == "mean" else len(tokens) ** 0.5)
