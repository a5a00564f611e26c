"""What an image model of Hugging Face makes of its network's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rowcall.backends.huggingface.heads import Classifier
from rowcall.tensors import Signature, Tensors, TensorSpec

STATES = "last_hidden_state"


@dataclass(frozen=True)
class Head:
    """A label and scores from the logits, or else an embedding from the output that it `reads`."""

    reads: str
    classifier: Classifier | None = None

    @property
    def classes(self) -> Sequence[str] | None:
        return self.classifier.classes if self.classifier else None

    def outputs(self, network: Signature) -> list[TensorSpec]:
        if self.classes:
            return [TensorSpec("label", str, [None]), TensorSpec("scores", "f4", [None, len(self.classes)])]
        (shape,) = [spec.shape or (None, None) for spec in network.outputs if spec.name == self.reads]
        return [TensorSpec("embedding", "f4", [None, shape[-1 if self.reads == STATES else 1]])]

    def __call__(self, outputs: Tensors) -> Tensors:
        values = outputs[self.reads]
        if self.classifier:
            return self.classifier(values, np.empty(0))
        values = values[:, 0] if self.reads == STATES else values.reshape(len(values), -1)
        return {"embedding": values.astype(np.float32)}
