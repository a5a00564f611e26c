"""What kind of model a folder's files make."""

import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rowcall.backends.huggingface.heads import Classifier, Embedder
from rowcall.backends.huggingface.sentence_config import (
    is_cross_encoder,
    read_activation,
    read_sentence_config,
)
from rowcall.backends.images.hub import with_images
from rowcall.errors import ModelError, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.model_files import Fetch, ModelFiles
from rowcall.models.multi_device import on_each_device
from rowcall.models.with_method import WithMethod
from rowcall.tensors.methods import RAW

log = logging.getLogger("rowcall")

GRAPHS = (".onnx", ".ort")
_ONNX = ("onnx/model.onnx", "model.onnx")
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_OPTIONS: dict[str | None, list[str]] = {
    "embedding": ["pooling", "normalize"],
    "classification": ["truncate"],
}
_TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


def load(folder: Path, config: ModelConfig) -> Model:
    return on_each_device(partial(open_folder, folder, title=str(folder)), config)


def open_folder(
    folder: Path, options: ModelConfig, *, title: str, weights: str | None = None, fetch: Fetch | None = None
) -> Model:
    """An embedder or a classifier of text takes strings. Any other model takes its own tensors."""
    files = ModelFiles(folder / "config.json", fetch=fetch)
    config = files.json("config.json") if files.has("config.json") else {}
    if files.has("adapter_config.json") and not (weights or "").endswith(GRAPHS):
        raise ModelError(
            f"{title} has an adapter, which transformers would apply and rowcall cannot. "
            "Save the result of PEFT's merge_and_unload() to a new folder, and load that"
        )
    task = _task(files, config, options)
    options.allow(title, ["device", *_OPTIONS.get(task, ())])
    sentence = read_sentence_config(files) if task else None  # it may refuse, so before any download
    # ONNX Runtime is the lighter on a CPU, and PyTorch the one that is usually installed for a GPU.
    named = config.get("transformers_weights")  # transformers reads this file in the place of the usual ones
    tensors = (str(named),) if named else _SAFETENSORS
    choices = (*_ONNX, *tensors) if options.one_device.kind == "cpu" else (*tensors, *_ONNX)
    weights = weights or next(filter(files.has, choices), None)
    if weights is None:
        raise ModelError(f"{title} has no model.onnx or model.safetensors; pickled weights are not loaded")
    source = ModelFiles(folder / weights, fetch=fetch)
    inner = ModelConfig(device=options.device, workers=options.workers)
    network: Model
    if weights.endswith(GRAPHS):
        from rowcall.backends.onnx.model import OnnxModel

        network = OnnxModel(source, inner)
    else:
        from rowcall.backends.huggingface.task_pipeline import open_pipeline
        from rowcall.backends.torch.transformer import TransformerModel

        inner = replace(inner, example=None if task else options.example)
        if pipeline := open_pipeline(files, source, config, inner, title):
            return pipeline
        network = TransformerModel(source, config, inner, headless=task == "embedding")
    if not _reads_text(files, config):
        return with_images(network, files, config, title)
    if sentence is None:
        return _with_raw_texts(network, files, config, title, graph=weights.endswith(GRAPHS))
    from rowcall.backends.huggingface.pairs import TextClassifier
    from rowcall.backends.huggingface.text_model import TextModel
    from rowcall.backends.huggingface.tokenizer import read_tokenizer

    head = Embedder.read(sentence, options) if task == "embedding" else Classifier.read(config)
    tokenizer = read_tokenizer(files, config, sentence, by_transformers=not weights.endswith(GRAPHS))
    if task == "embedding":
        return TextModel(title, tokenizer, head, files.paths(), network)
    return TextClassifier(title, replace(tokenizer, truncate=options.truncate), head, files.paths(), network)


def _with_raw_texts(
    model: Model, files: ModelFiles, config: dict[str, Any], title: str, *, graph: bool
) -> Model:
    """For a reranker or a tagger. If its files cannot be followed, a notice says why it takes no texts."""
    (architecture, *_) = config.get("architectures") or [""]
    head, reranks = Classifier.read(config), is_cross_encoder(files, config)
    tags = architecture.endswith("ForTokenClassification")
    if not (tags or reranks):
        return model
    try:
        from rowcall.backends.huggingface.entities import OVERLAP, EntityTagger
        from rowcall.backends.huggingface.pairs import Reranker
        from rowcall.backends.huggingface.tokenizer import read_tokenizer

        sentence = read_sentence_config(files, cross_encoder=reranks)
        tokenizer = read_tokenizer(files, config, sentence, by_transformers=not graph, overlap=OVERLAP * tags)
        if not tags:
            _check_scores_pairs(model, config, head)
        head = Classifier(head.classes, "softmax" if tags else read_activation(files, config))
        kind = EntityTagger if tags else Reranker
        return WithMethod(model, RAW, partial(kind, title, tokenizer, head, files.paths()))
    except RowcallError as error:
        log.warning("%s takes no %s: %s", title, "texts" if tags else "pairs of texts", error)
        return model


def _check_scores_pairs(network: Model, config: dict[str, Any], head: Classifier) -> None:
    if len(head.classes) != 1:
        raise ModelError(f"expected one score for a pair, got {len(head.classes)} labels")
    inputs = [spec.name for spec in network.signature.inputs]
    if config.get("type_vocab_size", 0) > 1 and "token_type_ids" not in inputs:
        raise ModelError("without token_type_ids, its network cannot tell the query from the document")


def _reads_text(files: ModelFiles, config: dict[str, Any]) -> bool:
    if re.search("VisionModel|ForImageClassification", str(config.get("architectures"))):
        return False  # CLIP's processor saves its tokenizer beside such a model too
    return bool(config) and any(map(files.has, _TOKENIZERS)) and not files.has("preprocessor_config.json")


def _task(files: ModelFiles, config: dict[str, Any], options: ModelConfig) -> str | None:
    if not _reads_text(files, config):
        return None
    if is_cross_encoder(files, config):  # a reranker's score of one text would mean nothing
        return None
    if files.has("modules.json"):
        return "embedding"
    (architecture, *_) = config.get("architectures") or ["Model"]
    if architecture.endswith("ForSequenceClassification"):
        return "classification"
    encoder = architecture.endswith(("Model", "ForMaskedLM")) and not architecture.endswith("HeadModel")
    return "embedding" if encoder or options.pooling else None
