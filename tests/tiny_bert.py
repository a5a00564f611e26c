"""BERT with random weights and a real tokenizer, as a reranker or a token classifier."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

LIMIT = 32  # tokens
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "DATE"]


def tiny_bert(folder, head, seed=0, labels=("LABEL_0",), **config):
    import transformers

    transformers.set_seed(seed)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    settings = transformers.BertConfig(
        initializer_range=0.7, id2label=dict(enumerate(labels)), **sizes, **config
    )
    getattr(transformers, f"BertFor{head}Classification")(settings).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder / name)
    change(folder / "tokenizer_config.json", model_max_length=LIMIT)
    return folder


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def cross_encoder_scores(source, queries, documents, **options):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(source), device="cpu").predict(
        list(zip(queries, documents, strict=True)), **options
    )


def pipeline_entities(source, texts, limit=LIMIT):
    from transformers import pipeline

    tagger = pipeline("ner", str(source), aggregation_strategy="simple", stride=limit // 4, device="cpu")
    rows = tagger(list(texts))
    return [[each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in row] for row in rows]
