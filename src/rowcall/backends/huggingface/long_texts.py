"""The part of a long text that decides the tokens that are kept.

A tokenizer takes some 200 bytes of memory for each character that it is given, however few tokens it keeps.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import tokenizers

_MARGIN = 128  # tokens beyond the limit. A word's pieces may depend on its end, and WordPiece has up to 100
_EDGE = 256  # characters at each end of a run that are left in place: more than any token has
_CUTS = 16  # SentencePiece's longest piece
_STEP = 1 << 14  # characters


@dataclass(frozen=True)
class _Tokens:
    ids: list[int]
    words: list[Any]
    spans: list[tuple[int, int]]


class Shortener:
    """Gives a text with the same kept tokens as the whole one, and with some more, so that it counts as cut.

    Below `shorten`, texts and tokens run from the end that is kept: backwards, if the left is cut off.
    """

    def __init__(self, backend: Any, limit: int) -> None:
        self._limit, self._order = limit, -1 if backend.truncation["direction"] == "left" else 1
        self._window = 8 * (limit + _MARGIN)  # characters, which hold that many tokens of most languages
        added = list(backend.get_added_tokens_decoder().values())
        self._takes_spaces = tuple(t.content[:: self._order] for t in added if t.lstrip or t.rstrip)
        self._uncut = tokenizers.Tokenizer(backend.model)  # it shares the vocabulary
        for part in ("normalizer", "pre_tokenizer"):
            if (value := getattr(backend, part)) is not None:
                setattr(self._uncut, part, value)
        self._uncut.add_tokens(added)

    def shorten(self, text: str) -> str:
        if len(text) <= 2 * self._window:
            return text
        text = text[:: self._order]
        head, read, step = "", 0, self._window
        while read + 2 * step < len(text):
            head, read = head + text[read : read + step], read + step
            tokens = self._tokens(head)
            if len(tokens.ids) > self._limit + _MARGIN and self._is_enough(head, tokens, text[read:]):
                return head[:: self._order]
            head = self._without_runs(head, tokens)
            step = max(len(head), _STEP)
        return (head + text[read:])[:: self._order]

    def _is_enough(self, head: str, tokens: _Tokens, rest: str) -> bool:
        """Whether the rest of the text cannot change the tokens that are kept."""
        limit = self._limit
        if head[tokens.spans[limit][1] :].isspace() and rest.lstrip().startswith(self._takes_spaces):
            return False
        # Words are tokenized one by one, and are found from the left. A cut can move the last boundary.
        if self._order == 1 and tokens.words[limit] + 1 < tokens.words[-_MARGIN]:
            return True
        # A cut at a boundary between two of the whole text's tokens changes none of them. Some cut among
        # these is at one, so if all agree, all are right. They differ in a repeated pattern, such as digits
        # in groups of three, whose tokens depend on its whole length.
        if len(rest) < _CUTS * len(head):
            return False
        cuts = sorted({cut for start, end in tokens.spans[-2 * _CUTS :] for cut in range(start, end)})
        return all(self._tokens(head[:cut]).ids[:limit] == tokens.ids[:limit] for cut in cuts[-_CUTS:])

    def _without_runs(self, head: str, tokens: _Tokens) -> str:
        """Leave out the middle of each long run that is one unknown token, or none, as spaces may be."""
        bounds = sorted({0, len(head), *(bound for span in tokens.spans for bound in span)})
        parts = (head[start:end] for start, end in pairwise(bounds))
        shorter = "".join(part[:_EDGE] + part[-_EDGE:] if len(part) > 4 * _EDGE else part for part in parts)
        # The letter stands for what follows: it shows whether a boundary between words was left out.
        same = len(shorter) < len(head) and self._tokens(shorter + "a").ids == self._tokens(head + "a").ids
        return shorter if same else head

    def _tokens(self, head: str) -> _Tokens:
        encoding = self._uncut.encode(head[:: self._order])
        if self._order == 1:
            return _Tokens(encoding.ids, encoding.word_ids, encoding.offsets)
        spans = [(len(head) - end, len(head) - start) for start, end in reversed(encoding.offsets)]
        return _Tokens(encoding.ids[::-1], [], spans)
