"""Embeds the texts of a JSON file with fastembed, saves the vectors, and prints the seconds that it took."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding

folder, source, target, batch = sys.argv[1:]
texts = json.loads(Path(source).read_text())
model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder)
list(model.embed(texts[:64], batch_size=int(batch)))
started = time.perf_counter()
vectors = np.array(list(model.embed(texts, batch_size=int(batch))))
print(time.perf_counter() - started)
np.save(target, vectors)
