"""A token classifier as a model from a text to its entities.

They are those of transformers' pipeline with `aggregation_strategy="simple"` and a `stride`.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from rowcall.backends.huggingface.heads import Embedder
from rowcall.backends.huggingface.text_model import TextModel
from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Tensors, TensorSpec
from rowcall.tensors.json_values import object_array
from rowcall.tensors.spec import json_spec

Entity = dict[str, Any]

OVERLAP = 0.25  # the share of a window's tokens that the next one reads again
LONGEST = 100_000  # characters. All of a text is read, so this bounds the time that one row takes
_SAMPLE = [[{"entity_group": "LOC", "score": 0.5, "word": "Oslo", "start": 0, "end": 4}]]
_MEAN = Embedder(("mean",), normalize=False, width=None)


class EntityTagger(TextModel):
    """Its head classifies each token. Its tokenizer cuts a long text into windows that overlap."""

    _KIND = "entities"

    def __init__(self, *recipe: Any) -> None:
        super().__init__(*recipe)
        self.classes = None

    def run(self, inputs: Tensors, config: str = "") -> Tensors:
        texts = self.signature.check(inputs)["text"].tolist()
        if (longest := max(map(len, texts), default=0)) > LONGEST:
            raise InvalidInput(
                f"input 'text': expected at most {LONGEST:,} characters, got {longest:,}; split the text"
            )
        windows = list(map(self._windows, texts, self._tokenizer.backend.encode_batch(texts)))
        found = iter(self._answer_by_length(list(chain(*windows)))["entities"])
        return {"entities": object_array([_merged(list(islice(found, len(each)))) for each in windows])}

    def _windows(self, text: str, encoding: Any) -> list["_Window"]:
        return [_Window(text, each) for each in (encoding, *encoding.overflowing) if len(each)]

    def _encode(self, inputs: Tensors, config: str = "") -> list["_Window"]:
        """The first window of each text, for the checks at load."""
        return [_Window(text, self._tokenizer.backend.encode(text)) for text in inputs["text"]]

    def _run_as_one_batch(self, inputs: Tensors) -> Tensors:
        """The probe's texts may have no entities, so it compares their logits."""
        return _MEAN(*self._forward(self._encode(inputs)))

    def _output_spec(self, name: str, sample: Array) -> TensorSpec:
        return json_spec(name, _SAMPLE)

    def _answer(self, encodings: Sequence["_Window"]) -> Tensors:
        logits, _ = self._forward(encodings)
        entities = [list(self._entities(*both)) for both in zip(encodings, logits, strict=True)]
        return {"entities": object_array(entities)}

    def _entities(self, window: "_Window", logits: Array) -> Iterator[Entity]:
        places = np.flatnonzero(np.equal(window.special_tokens_mask, 0))
        tagged = self._head(logits[places], places)
        labels, scores = tagged["label"], tagged["scores"].max(axis=1)
        starts = [n for n, label in enumerate(labels) if not n or not _continues(labels[n - 1], label)]
        for start, stop in pairwise([*starts, len(labels)]):
            if (group := labels[start].split("-", 1)[-1]) != "O":
                yield {
                    "entity_group": group,
                    "score": float(scores[start:stop].mean()),
                    "word": self._word(window, places[start:stop]),
                    "start": window.offsets[places[start]][0],
                    "end": window.offsets[places[stop - 1]][1],
                }

    def _word(self, window: "_Window", places: Array) -> str:
        """The tokens as text. An unknown token is shown as it was written."""
        backend = self._tokenizer.backend
        unknown = getattr(backend.model, "unk_token", "<unk>")
        tokens = [
            window.text[slice(*window.offsets[place])] if token == unknown else token
            for place in places
            for token in [backend.id_to_token(window.ids[place])]
        ]
        return str(backend.decoder.decode(tokens)) if backend.decoder else " ".join(tokens)


class _Window:
    """As much of a text as the network reads at once. Its offsets count from the start of the text."""

    def __init__(self, text: str, encoding: Any) -> None:
        self.text, self.ids, self.type_ids = text, encoding.ids, encoding.type_ids
        self.offsets, self.special_tokens_mask = encoding.offsets, encoding.special_tokens_mask

    def __len__(self) -> int:
        return len(self.ids)


def _continues(before: str, label: str) -> bool:
    kinds = [each[2:] if each.startswith(("B-", "I-")) else each for each in (before, label)]
    return kinds[0] == kinds[1] and not label.startswith("B-")


def _merged(windows: list[list[Entity]]) -> list[Entity]:
    """Where two windows' entities overlap, the longer one stays, or else the surer one."""
    if len(windows) == 1:
        return windows[0]
    kept: list[Entity] = []
    for entity in sorted(chain(*windows), key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept
