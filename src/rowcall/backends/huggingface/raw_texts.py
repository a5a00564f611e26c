"""The raw method of a reranker or a token classifier."""

import logging
from functools import partial
from typing import Any

from rowcall.backends.huggingface.heads import Classifier
from rowcall.backends.huggingface.sentence_config import (
    is_cross_encoder,
    read_activation,
    read_sentence_config,
)
from rowcall.errors import ModelError, RowcallError
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.models.with_method import WithMethod
from rowcall.tensors.methods import RAW

log = logging.getLogger("rowcall")


def with_raw_texts(
    model: Model, files: ModelFiles, config: dict[str, Any], title: str, *, graph: bool
) -> Model:
    """If the files cannot be followed, a notice says why, and the model takes only tensors."""
    (architecture, *_) = config.get("architectures") or [""]
    head, reranks = Classifier.read(config), is_cross_encoder(files, config)
    tags = architecture.endswith("ForTokenClassification")
    if not (tags or reranks):
        return model
    try:
        from rowcall.backends.huggingface.entities import OVERLAP, EntityTagger
        from rowcall.backends.huggingface.reranker import Reranker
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
