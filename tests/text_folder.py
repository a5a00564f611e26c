"""A tiny embedding model in the Hugging Face layout, which needs no download."""

import json

import numpy as np
import onnx
import tokenizers

from tests.graphs import parse, save

WORDS = ["[PAD]", "[UNK]", "the", "cat", "sat", "on", "mat", "hello", "1", "."]


def text_folder(folder):
    """A text's embedding is the count of each of `WORDS` in it, scaled to length 1."""
    (folder / "onnx").mkdir(parents=True)
    graph = parse(
        f"g (int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,{len(WORDS)}] last_hidden_state)"
        "{ last_hidden_state = Gather(table, input_ids) }"
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(len(WORDS), dtype="f"), "table"))
    save(folder / "onnx", graph)
    (folder / "config.json").write_text(
        json.dumps({"architectures": ["BertModel"], "max_position_embeddings": 64})
    )
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
