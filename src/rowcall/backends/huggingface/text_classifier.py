"""A classifier of one text, which also takes two, as transformers' pipeline does."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from rowcall.backends.huggingface.reranker import PairEncoder
from rowcall.backends.huggingface.text_model import TextModel
from rowcall.models.model import Model
from rowcall.tensors import Tensors


class TextClassifier(TextModel):
    @property
    def methods(self) -> Mapping[str, Model]:
        return {**super().methods, "pair": self._of_pairs}

    @cached_property
    def _of_pairs(self) -> Model:
        return _PairClassifier(*self._recipe)


class _PairClassifier(TextModel):
    _TEXTS, _KIND = ("text", "text_pair"), "text_pair"

    def close(self) -> None:
        """The network belongs to the default method."""

    @cached_property
    def _pairs(self) -> PairEncoder:
        return PairEncoder(self._tokenizer)

    def _encode(self, inputs: Tensors, config: str = "") -> list[Any]:
        """The pipeline reads a text alone if its pair is empty."""
        texts, seconds = inputs["text"].tolist(), inputs["text_pair"].tolist()
        rows = zip(texts, seconds, self._pairs.encode(texts, seconds, None), strict=True)
        return [pair if second else self._tokenizer.encode([text])[0] for text, second, pair in rows]
