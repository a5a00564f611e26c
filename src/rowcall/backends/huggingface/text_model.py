"""A tokenizer, a network and a head as one model of strings."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rowcall.backends.huggingface.heads import Classifier, Embedder
from rowcall.backends.huggingface.tokenizer import Tokenizer
from rowcall.backends.kinds import AroundNetwork
from rowcall.checks.closeness import batch_tolerance
from rowcall.checks.probe import probe
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.models.model import Model, call, fingerprint_of, set_verdict, verdict_of
from rowcall.models.verdict import Verdict
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, join_rows, listed, take_rows
from rowcall.tensors.column import Column
from rowcall.tensors.spec import specs_of

log = logging.getLogger("rowcall")

# Tokens in one run, and the padding among them. That much padding costs about as much as another run.
_CPU_GROUP = 512, 16
_GPU_GROUP = 32_768, 4096
_EMPTY_IS_A_TEXT = Column(categories=("",))  # a CSV file cannot tell it from a missing one
_MOST_SPECIAL = 4  # tokens around a pair of texts
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_SUBJECTS = (
    "Good.",
    "The cat sat on the mat.",
    "1 2 3",
    "This is not what I had hoped for, and I want it gone.",
)
_NEIGHBOURS = ("no", "Rows of very different lengths share a batch. " * 4, "?")


class TextModel(AroundNetwork):
    _TEXTS: ClassVar[tuple[str, ...]] = ("text",)  # its inputs
    _KIND = "text"  # in the fingerprint

    def __init__(
        self,
        title: str,
        tokenizer: Tokenizer,
        head: Embedder | Classifier,
        files: tuple[Path, ...],
        network: Model,
    ) -> None:
        super().__init__(title, tokenizer, head, files, network)
        self._title, self._tokenizer, self._network, self._head = title, tokenizer, network, head
        self._inputs = {spec.name: spec.dtype for spec in network.signature.inputs}
        outputs = [spec.name for spec in network.signature.outputs]
        self._reads = next((name for name in head.reads if name in outputs), "")
        if not self._reads or not {"input_ids"} <= set(self._inputs) <= set(_TOKEN_INPUTS):
            raise ModelError(
                f"{title}: expected a network from {listed(_TOKEN_INPUTS)} to {head.reads[0]!r}, "
                f"got one from {listed(self._inputs)} to {listed(outputs)}"
            )
        if warning := network.traits.batch_axis_warning:
            raise ModelError(f"{title}: {warning}")
        self.concurrency, self.thread_safe = network.concurrency, network.thread_safe
        self.classes, self.takes_config = head.classes, isinstance(head, Embedder) and bool(tokenizer.prompts)
        facts = [self._KIND, network.fingerprint, tokenizer.facts(), astuple(head)]
        has_types = any(tokenizer.backend.encode(*["a"] * len(self._TEXTS)).type_ids)
        if has_types and "token_type_ids" in self._inputs and not tokenizer.gives_types:
            facts.append("one type")
        self.fingerprint = fingerprint_of(b"", *facts)
        self._has_cut = False
        example = self._rows(_SUBJECTS[:1])
        self.traits = replace(
            network.traits.inherited(),
            predictable_time=False,
            trusted_io=True,
            example=example,
            files=(*files, *network.traits.files),
            count_tokens=tokenizer.count,
            # A bound method would be a cycle, which keeps the weights in memory.
            check_hits=partial(TextModel._check_lengths, weakref.proxy(self))
            if tokenizer.truncate is False
            else None,
            prompts=tokenizer.prompts if self.takes_config else None,
        )
        sample = self._answer(self._encode(example))
        self.signature = Signature(
            [TensorSpec(name, str, [None]).with_column(_EMPTY_IS_A_TEXT) for name in self._TEXTS],
            [self._output_spec(name, array) for name, array in sample.items()],
        )
        self._none = take_rows(sample, slice(0))
        self._check_independence(_GPU_GROUP if network.traits.on_gpu else _CPU_GROUP)

    def run(self, inputs: Tensors, config: str = "") -> Tensors:
        inputs = self.signature.check(inputs)
        encodings = self._encode(inputs, config)
        self._check_cut(encodings)
        return self._answer_by_length(encodings)

    def __repr__(self) -> str:
        return f"<text model {self._title}>"

    def _check_cut(self, encodings: Sequence[Any]) -> None:
        """sentence-transformers cuts a long text. transformers' pipeline raises, or reads all of it."""
        if not any(each.overflowing for each in encodings):
            return
        limit = self._tokenizer.limit
        if self._tokenizer.truncate is False:
            raise InvalidInput(
                f"input {listed(self._TEXTS)}: expected at most {limit:,} tokens, got more. To classify as "
                "much of a long text as fits, load the model with ",
                Option("truncate", True),
            )
        if not self._has_cut:
            self._has_cut = True
            log.warning("%s: long texts are cut at the limit of %d tokens", self._title, limit)

    def _check_lengths(self, inputs: Tensors) -> None:
        """A character gives at most four tokens, so short texts need not be read."""
        sizes = np.sum([list(map(len, texts.tolist())) for texts in inputs.values()], axis=0)
        if (long := 4 * sizes + _MOST_SPECIAL > self._tokenizer.limit).any():
            self._check_cut(self._encode(take_rows(inputs, long)))

    def _check_independence(self, group: tuple[int, int]) -> None:
        """If batching or padding would change a text's answer, each text runs alone."""
        verdict = verdict_of(self._network)
        if not verdict.coupled and "attention_mask" in self._inputs:
            rows = map(self._rows, (_SUBJECTS, _NEIGHBOURS))
            try:
                tolerance = batch_tolerance(self.traits)
                verdict = probe(self._run_as_one_batch, *rows, kind="made-up", tolerance=tolerance) or verdict
            except (InvalidInput, ModelError) as error:
                verdict = Verdict("coupled", str(error))
        self._group = group
        set_verdict(self, verdict)
        if not verdict.independent or "attention_mask" not in self._inputs:
            self._group = 0, 0
            if not verdict.random:
                cause = verdict.reason if verdict.coupled else "it is not known to ignore padding"
                set_verdict(self, Verdict("independent", f"each text runs alone, since {cause}"))

    def _run_as_one_batch(self, inputs: Tensors) -> Tensors:
        return self._answer(self._encode(inputs))

    def _rows(self, texts: Sequence[str]) -> Tensors:
        return {name: np.array(texts, object) for name in self._TEXTS}

    def _output_spec(self, name: str, sample: Array) -> TensorSpec:
        return specs_of({name: sample})[name]

    def _encode(self, inputs: Tensors, config: str = "") -> Sequence[Any]:
        return self._tokenizer.encode(inputs["text"].tolist(), config)

    def _answer_by_length(self, encodings: Sequence[Any]) -> Tensors:
        order = sorted(range(len(encodings)), key=lambda row: len(encodings[row]))
        groups = _groups([encodings[row] for row in order], *self._group)
        answers = join_rows([self._none, *map(self._answer, groups)])
        return take_rows(answers, np.argsort(order).astype(int))

    def _answer(self, encodings: Sequence[Any]) -> Tensors:
        return self._head(*self._forward(encodings))

    def _forward(self, encodings: Sequence[Any]) -> tuple[Array, Array]:
        """The network's output for one padded batch, and each row's number of tokens."""
        lengths = np.array([len(encoding) for encoding in encodings])
        if not lengths.all():
            raise InvalidInput(
                f"input {listed(self._TEXTS)}: expected at least one token in each text, got none"
            )
        positions = np.arange(lengths.max())
        mask = positions < lengths[:, None]
        ids, types = np.full(mask.shape, self._tokenizer.padding), np.zeros(mask.shape, int)
        ids[mask] = [token for encoding in encodings for token in encoding.ids]
        if self._tokenizer.gives_types:
            types[mask] = [kind for encoding in encodings for kind in encoding.type_ids]
        made = dict(zip(_TOKEN_INPUTS, (ids, mask, types, mask * positions), strict=True))
        outputs = call(self._network, {name: made[name].astype(kind) for name, kind in self._inputs.items()})
        return outputs[self._reads], lengths


def _groups(encodings: Sequence[Any], most_tokens: int, most_padding: int) -> Iterator[Sequence[Any]]:
    """Runs of encodings, which are in order of length."""
    start = tokens = 0
    for index, length in enumerate(map(len, encodings)):
        size = (index - start + 1) * length
        if index > start and (size > most_tokens or size - tokens - length > most_padding):
            yield encodings[start:index]
            start, tokens = index, 0
        tokens += length
    if encodings:
        yield encodings[start:]
