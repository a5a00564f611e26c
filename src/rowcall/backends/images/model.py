"""A decoder, a preparation and a network as one model of image files."""

import struct
import threading
from dataclasses import astuple, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from rowcall import host
from rowcall.backends.images.head import Head
from rowcall.backends.images.preparation import Preparation
from rowcall.backends.kinds import AroundNetwork
from rowcall.errors import InvalidInput
from rowcall.models.model import Model, call, fingerprint_of, set_verdict, verdict_of
from rowcall.models.verdict import Verdict
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, join_rows, take_rows

_MOST_DECODERS = 16
_CPU_BATCH, _GPU_BATCH = 4, 64  # on a CPU, a larger batch is no faster


class ImageModel(AroundNetwork):
    """A few images at a time go through the network, while other workers decode theirs."""

    def __init__(
        self, title: str, preparation: Preparation, head: Head | None, files: tuple[Path, ...], network: Model
    ) -> None:
        """Without a `head`, the outputs are the network's."""
        super().__init__(title, preparation, head, files, network)
        self._title, self._preparation, self._head, self._network = title, preparation, head, network
        self.can_draft = preparation.side is not None
        (self._pixels,) = network.signature.inputs
        self._draft = preparation.side if network.traits.draft_images else None
        outputs = head.outputs(network.signature) if head else network.signature.outputs
        self.signature = Signature([TensorSpec("image", bytes, [None])], outputs)
        self.classes = head.classes if head else network.classes
        facts = preparation.facts(), head and astuple(head), self._draft
        self.fingerprint = network.fingerprint and fingerprint_of(b"", "image", network.fingerprint, *facts)
        self.thread_safe = network.thread_safe or network.concurrency > 1
        if self.thread_safe:
            self.concurrency = max(network.concurrency, min(host.usable_cpus(), _MOST_DECODERS))
        self._free_network()
        host.call_after_fork(self._free_network)
        self.traits = replace(
            network.traits.inherited(),
            predictable_time=False,
            trusted_io=True,
            loose_shapes=network.traits.loose_shapes and not head,
            example={"image": np.array([_made_up_image(seed) for seed in range(3)], object)},
            files=(*files, *network.traits.files),
        )
        verdict, self._batch = verdict_of(network), 1
        if verdict.independent and network.traits.on_gpu:
            set_verdict(self, verdict)
            self._batch = _GPU_BATCH
        elif verdict.independent and head:
            # No batch is of a new kind: each is smaller than the probe's, and has levels from 0 to 255.
            set_verdict(self, replace(verdict, declared=True))
            self._batch = _CPU_BATCH
        elif verdict.random or (verdict.coupled and not verdict.row_for_row):
            set_verdict(self, verdict)
        else:
            set_verdict(self, Verdict("independent", "each image runs alone", declared=True))

    def run(self, inputs: Tensors) -> Tensors:
        files = inputs["image"]
        if not len(files):
            return take_rows(self.run({"image": np.array([_made_up_image(0)], object)}), slice(0))
        answers = []
        for start in range(0, len(files), self._batch):
            prepared = map(self._prepare, files[start : start + self._batch])
            answers += [self._answer(np.stack([*alike])) for _, alike in groupby(prepared, np.shape)]
        return answers[0] if len(answers) == 1 else join_rows(answers)

    def __repr__(self) -> str:
        return f"<image model {self._title}>"

    def _free_network(self) -> None:
        # A second run fills the cores that the first leaves idle between its layers.
        self._in_network = threading.Semaphore(max(2, self._network.concurrency))

    def _prepare(self, file: bytes) -> Array:
        from rowcall.backends.image_file import decode_image

        try:
            return self._preparation(decode_image(file, draft=self._draft))
        except InvalidInput as error:
            raise InvalidInput("input 'image': ", error) from None

    def _answer(self, pixels: Array) -> Tensors:
        with self._in_network:
            outputs = call(self._network, {self._pixels.name: pixels.astype(self._pixels.dtype, copy=False)})
        return self._head(outputs) if self._head else outputs


def _made_up_image(seed: int) -> bytes:
    """16 x 16 pixels of coloured noise as a BMP file, which takes no library to write."""
    pixels = np.random.default_rng(seed).bytes(3 * 16 * 16)
    return b"BM" + struct.pack("<I4xIIHHHH", 26 + len(pixels), 26, 12, 16, 16, 1, 24) + pixels
