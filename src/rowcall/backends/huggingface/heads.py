"""From a network's output to what a user wants of a text: an embedding, or a label and scores."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rowcall.backends.huggingface.sentence_config import SentenceConfig
from rowcall.errors import ModelError, Option
from rowcall.models.config import ModelConfig
from rowcall.tensors import Array, Tensors


@dataclass(frozen=True)
class Embedder:
    poolings: tuple[str, ...]
    normalize: bool
    width: int | None  # the leading values that are kept
    reads: ClassVar = ("last_hidden_state", "token_embeddings")
    classes: ClassVar = None

    @classmethod
    def read(cls, sentence: SentenceConfig, options: ModelConfig) -> "Embedder":
        poolings = (options.pooling,) if options.pooling else sentence.poolings
        if not poolings:
            raise ModelError("modules.json has no Pooling step: choose one with ", Option("pooling"))
        return cls(
            poolings, sentence.normalize if options.normalize is None else options.normalize, sentence.width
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


def _pooled(pooling: str, tokens: Array) -> Any:
    if pooling in ("cls", "last"):
        return tokens[0 if pooling == "cls" else -1]
    if pooling == "max":
        return tokens.max(axis=0)
    if pooling == "weighted_mean":
        return np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1, dtype=np.float32))
    return tokens.sum(axis=0) / (len(tokens) if pooling == "mean" else len(tokens) ** 0.5)
