"""One model of each kind, with rows and its own library's answers, for the tests that all must pass."""

import json
import os
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from huggingface_hub import hf_hub_download

import rowcall
from rowcall.tensors.json_values import object_array
from tests import graphs, images
from tests.tiny_bert import TAGS, cross_encoder_scores, pipeline_entities, tiny_bert

ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
TEXTS = np.array([f"Row {n} is {'very ' * (n % 9)}good." for n in range(40)], object)


@dataclass
class Case:
    source: object
    rows: np.ndarray
    output: str
    expected: np.ndarray
    options: dict = field(default_factory=dict)  # the engine's and the jobs'
    names: tuple = ()  # the inputs of a raw method, one for each column of `rows`

    def request(self, rows=slice(None)):
        return dict(zip(self.names, self.rows[rows].T, strict=True)) if self.names else self.rows[rows]

    @property
    def table(self):
        return pa.table({"id": range(40), **(self.request() if self.names else {"column": list(self.rows)})})

    @property
    def columns(self):
        """The `inputs` of a job on the table."""
        return None if self.names else "column"

    def check(self, values, rows=slice(None)):
        if self.expected.dtype.hasobject:
            assert [json.loads(v) if isinstance(v, bytes | str) else v for v in values] == list(
                self.expected[rows]
            )
        else:
            np.testing.assert_allclose(np.array(values), self.expected[rows], atol=1e-5)


def _network(seed):
    import torch

    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    return module, module(torch.tensor(ROWS)).detach().numpy()


def module(folder, seed):
    network, expected = _network(seed)
    return Case(network, ROWS, "output", expected)


def program(folder, seed):
    import torch

    network, expected = _network(seed)
    exported = torch.export.export(
        network, (torch.tensor(ROWS),), dynamic_shapes=[{0: torch.export.Dim("n")}]
    )
    torch.export.save(exported, folder / "m.pt2")
    return Case(folder / "m.pt2", ROWS, "output", expected)


def classifier(folder, seed):
    import transformers

    tiny_bert(folder, "Sequence", seed, ("no", "yes"))
    network = transformers.BertForSequenceClassification.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        list(TEXTS), padding=True, return_tensors="pt"
    )
    return Case(folder, TEXTS, "scores", network(**tokens).logits.softmax(1).detach().numpy())


def reranker(folder, seed):
    tiny_bert(folder, "Sequence", seed, sentence_transformers={"activation_fn": "torch.nn.Sigmoid"})
    pairs = np.stack([TEXTS[::-1], TEXTS], axis=1)
    return Case(folder, pairs, "score", cross_encoder_scores(folder, *pairs.T), names=("query", "document"))


def tagger(folder, seed):
    expected = pipeline_entities(tiny_bert(folder, "Token", seed, TAGS), TEXTS)
    return Case(folder, TEXTS[:, None], "entities", object_array(expected), names=("text",))


def embedder(folder, seed):
    import tokenizers

    repository, expected = "Xenova/all-MiniLM-L6-v2", []
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(list(TEXTS))
    ids, mask = (np.array([getattr(e, name) for e in encodings]) for name in ("ids", "attention_mask"))
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    states = graphs.reference(hf_hub_download(repository, "onnx/model.onnx"), inputs)["last_hidden_state"]
    expected = states[:, 0] if seed else (states * mask[..., None]).sum(1)
    source = rowcall.load(f"hf://{repository}", pooling="cls") if seed else f"hf://{repository}"
    return Case(source, TEXTS, "embedding", expected / np.linalg.norm(expected, axis=1, keepdims=True))


def estimator(folder, seed):
    import skops.io
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression().fit(ROWS, ROWS[:, seed] > 0)
    skops.io.dump(fitted, folder / "m.skops")
    return Case(folder / "m.skops", ROWS, "probabilities", fitted.predict_proba(ROWS))


def xgboost(folder, seed):
    from xgboost import XGBClassifier

    fitted = XGBClassifier(n_estimators=3, n_jobs=1).fit(ROWS, ROWS[:, seed] > 0)
    fitted.save_model(folder / "m.ubj")
    return Case(folder / "m.ubj", ROWS, "probabilities", fitted.predict_proba(ROWS))


def lightgbm(folder, seed):
    from lightgbm import Dataset, train

    settings = {"min_data_in_leaf": 3, "num_threads": 1, "verbose": -1}
    booster = train(settings, Dataset(ROWS, ROWS[:, seed]), 3)
    booster.save_model(folder / "m.txt")
    return Case(folder / "m.txt", ROWS, "prediction", booster.predict(ROWS))


def catboost(folder, seed):
    from catboost import CatBoostClassifier

    fitted = CatBoostClassifier(3, verbose=0, allow_writing_files=False, thread_count=1)
    fitted.fit(ROWS, ROWS[:, seed] > 0).save_model(folder / "m.cbm")
    return Case(folder / "m.cbm", ROWS, "probabilities", fitted.predict_proba(ROWS))


def image_classifier(folder, seed):
    files = images.jpegs(40)
    expected = images.by_transformers(images.classifier(folder, seed), files)
    return Case(folder, files[:, None], "scores", expected, names=("image",))


def mlflow(folder, seed):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow.models import infer_signature
    from mlflow.sklearn import save_model
    from sklearn.linear_model import Ridge

    expected = (fitted := Ridge().fit(ROWS, ROWS[:, seed])).predict(ROWS)
    settings = {"pip_requirements": [], "serialization_format": "cloudpickle"}
    save_model(fitted, folder / "m", signature=infer_signature(ROWS, expected), **settings)
    return Case(folder / "m", ROWS, "prediction", expected)


def function(folder, seed):
    (folder / "m.py").write_text(f"def f(x):\n    return x * {seed + 2}\nf.example = [[1.0] * 4] * 2\n")
    return Case(f"{folder / 'm.py'}:f", ROWS, "output", ROWS * (seed + 2), {"processes": True})


def pipeline(folder, seed):
    text = f"""g (float[N,4] x) => (float[N,4] y) <float k = {{{seed + 2}}}> {{
        a = Tanh(x)
        b = Mul(a, k)
        y = Add(b, x)
    }}"""
    path = graphs.save(folder, text)
    rowcall.split(path, to=folder / "split", at=["a"])
    return Case(folder / "split", ROWS, "y", graphs.reference(path, {"x": ROWS})["y"])


KINDS = [
    module,
    program,
    classifier,
    embedder,
    reranker,
    tagger,
    image_classifier,
    estimator,
    xgboost,
    lightgbm,
    catboost,
    mlflow,
    function,
    pipeline,
]
