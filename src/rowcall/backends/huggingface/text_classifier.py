"""A classifier of one text, which also takes two, as transformers' pipeline does."""

from collections.abc import Mapping
from functools import cached_property

from rowcall.backends.huggingface.reranker import Pair, PairEncoder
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

    def _encode(self, inputs: Tensors, config: str = "") -> list[Pair]:
        return self._pairs.encode(inputs["text"].tolist(), inputs["text_pair"].tolist(), None)
