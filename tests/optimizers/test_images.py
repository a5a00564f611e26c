"""The levels exact and fast for a model that takes image files."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import rowcall
from rowcall.optimizers.candidates.onnx_runtime import OnnxRuntime
from tests import images


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return rowcall.load(images.classifier(tmp_path_factory.mktemp("classifier")))


def scores(model, files):
    with rowcall.Engine(model) as engine:
        return engine.predict({"image": files})["scores"]


def test_exact_needs_no_images_and_keeps_both_fingerprints(original, search):
    search(OnnxRuntime())
    model, files = rowcall.load(original, optimize="exact"), images.jpegs(3)
    assert (model.fingerprint, model.methods["raw"].fingerprint) == (
        original.fingerprint,
        original.methods["raw"].fingerprint,
    )
    np.testing.assert_allclose(scores(model, files), scores(original, files), atol=1e-5)
    assert model.traits.optimization.kept.candidate == "onnxruntime" and not model.wrapped.passed_on


def test_fast_decodes_a_draft_within_its_bounds_and_a_later_load_finds_that(original, search):
    tried, files = search(), images.jpegs(200)
    model = rowcall.optimize(original, pa.table({"image": list(files)}), min_agreement=0.9).model
    assert tried == ["draft"] and model.methods["raw"].fingerprint != original.methods["raw"].fingerprint
    drafts = scores(model, files[:5])
    assert 1e-6 < np.abs(drafts - scores(original, files[:5])).max() < 0.02
    later = pickle.loads(pickle.dumps(rowcall.load(original, optimize="fast", min_agreement=0.9)))
    np.testing.assert_allclose(scores(later, files[:5]), drafts, rtol=0, atol=3e-7)

    strict = rowcall.load(original, optimize="fast", example=files, max_difference=1e-6)
    assert strict.traits.optimization.trials[0].status == "rejected"
    assert strict.methods["raw"].fingerprint == original.methods["raw"].fingerprint
