"""The models that read two texts as one: rerankers, and classifiers of pairs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from rowcall.backends.huggingface.text_model import TextModel
from rowcall.backends.huggingface.tokenizer import Tokenizer
from rowcall.errors import InvalidInput
from rowcall.models.model import Model
from rowcall.tensors import Tensors
from rowcall.wire.codec import LOGITS, UNCUT

_CONFIG = re.compile(rf"(?:{LOGITS}(\d{{0,9}})({UNCUT})?)?")


class _PairModel(TextModel):
    @cached_property
    def _pairs(self) -> "PairEncoder":
        return PairEncoder(self._tokenizer)


class Reranker(_PairModel):
    """It gives the score of `CrossEncoder.predict`. Its head is a classifier of one class."""

    _TEXTS, _KIND = ("query", "document"), "pairs"

    def __init__(self, *recipe: Any) -> None:
        super().__init__(*recipe)
        self.classes, self.takes_config = None, True
        self.traits = replace(self.traits, gives_logits=True)

    def run(self, inputs: Tensors, config: str = "") -> Tensors:
        logits = super().run(inputs, config)["score"]
        return {"score": logits if config else self._head(logits[:, None], logits)["scores"][:, 0]}

    def _encode(self, inputs: Tensors, config: str = "") -> list["Pair"]:
        if not (asked := _CONFIG.fullmatch(config)):
            raise InvalidInput(f"expected no config, or {LOGITS!r}, got {config[:40]!r}")
        most = int(asked[1]) if asked[1] else None
        pairs = self._pairs.encode(inputs["query"].tolist(), inputs["document"].tolist(), most)
        if asked[2] and any(pair.overflowing for pair in pairs):
            raise InvalidInput(
                f"expected at most {self._tokenizer.limit} tokens in the query and a document together, "
                "since `truncate` is false"
            )
        return pairs

    def _answer(self, encodings: Any) -> Tensors:
        return {"score": self._forward(encodings)[0].astype(np.float32).reshape(len(encodings))}


class TextClassifier(TextModel):
    """A classifier of one text, which also takes two, as transformers' pipeline does."""

    @property
    def methods(self) -> Mapping[str, Model]:
        return {**super().methods, "pair": self._of_pairs}

    @cached_property
    def _of_pairs(self) -> Model:
        return _PairClassifier(*self._recipe)


class _PairClassifier(_PairModel):
    _TEXTS, _KIND = ("text", "text_pair"), "text_pair"

    def close(self) -> None:
        """The network belongs to the default method."""

    def _encode(self, inputs: Tensors, config: str = "") -> list[Any]:
        """The pipeline reads a text alone if its pair is empty."""
        texts, seconds = inputs["text"].tolist(), inputs["text_pair"].tolist()
        rows = zip(texts, seconds, self._pairs.encode(texts, seconds, None), strict=True)
        return [pair if second else self._tokenizer.encode([text])[0] for text, second, pair in rows]


@dataclass(frozen=True)
class Pair:
    """What `TextModel` reads of an encoding."""

    ids: list[int]
    type_ids: list[int]
    overflowing: bool

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class _Text:
    ids: list[int]  # at most the model's limit
    length: float  # of the whole text, in tokens


class PairEncoder:
    """Gives the tokenizer's own ids for a pair, cut by its rule `longest_first`.

    The tokenizer would read the query again for each document, and would build a pair from every two pieces
    that it cuts off.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._cuts_left = tokenizer.backend.truncation["direction"] == "left"
        sample = tokenizer.backend.encode("a", "a")
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        # Each part of a pair: which text it is, or None for special tokens; its type; and its ids.
        self._template = [
            (text, kind, [token[2] for token in run])
            for (text, kind), run in groupby(tokens, key=lambda token: token[:2])
        ]
        self._room = tokenizer.limit - sample.sequence_ids.count(None)

    def encode(self, queries: list[str], documents: list[str], most_of_document: int | None) -> list[Pair]:
        queries = [self._tokenizer.prompt + query for query in queries]
        texts = self._read(list({*queries, *documents}))
        return [
            self._pair(texts[query], texts[document], most_of_document)
            for query, document in zip(queries, documents, strict=True)
        ]

    def _read(self, texts: list[str]) -> dict[str, _Text]:
        parts = list(map(self._tokenizer.prepared, texts))
        encodings = self._tokenizer.backend.encode_batch_fast(parts, add_special_tokens=False)
        read = {}
        for text, part, encoding in zip(texts, parts, encodings, strict=True):
            length: float = len(encoding) + sum(map(len, encoding.overflowing))
            if length > self._tokenizer.limit:  # only a part may have been read, so this is an estimate
                length *= max(1, len(text) / len(part))
            read[text] = _Text(encoding.ids, length)
        return read

    def _pair(self, query: _Text, document: _Text, most_of_document: int | None) -> Pair:
        lengths = [query.length, min(document.length, most_of_document or document.length)]
        if cut := sum(lengths) > self._room:
            shorter = int(lengths[0] > lengths[1])
            lengths[shorter] = min(lengths[shorter], self._room // 2)
            lengths[1 - shorter] = self._room - lengths[shorter]
        kept = [
            text.ids[len(text.ids) - int(n) :] if self._cuts_left else text.ids[: int(n)]
            for text, n in zip((query, document), lengths, strict=True)
        ]
        parts = [(special if text is None else kept[text], kind) for text, kind, special in self._template]
        return Pair([n for ids, _ in parts for n in ids], [kind for ids, kind in parts for _ in ids], cut)
