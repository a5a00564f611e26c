"""Train the example classifier, and write digits.onnx and the held-out rows, digits.csv, beside this file."""

from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

here = Path(__file__).parent
pixels, labels = load_digits(return_X_y=True)
train, test, train_labels, test_labels = train_test_split(
    pixels.astype(np.float32), labels, test_size=0.25, random_state=0, stratify=labels
)
classifier = make_pipeline(MinMaxScaler(), MLPClassifier((64,), max_iter=500, random_state=0))
classifier.fit(train, train_labels)
print(f"held-out accuracy: {classifier.score(test, test_labels):.4f}")

# skl2onnx's defaults, ZipMap and all: the example is an export as people really have them.
model = to_onnx(classifier, train[:1], name="digits", target_opset={"": 17, "ai.onnx.ml": 3})
(here / "digits.onnx").write_bytes(model.SerializeToString())
header = ",".join([*(f"pixel_{index}" for index in range(64)), "label"])
np.savetxt(here / "digits.csv", np.column_stack([test, test_labels]), "%d", ",", header=header, comments="")
