"""The hub's addresses, and the settings in sentence-transformers' files."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowcall
from rowcall import InvalidInput, ModelError
from rowcall.backends.huggingface.download import parse_address
from tests.text_folder import text_folder

TEXTS = ["the cat sat on the mat " * 5, "hello"]


@pytest.mark.parametrize(
    ("address", "file", "revision"),
    [
        ("hf://o/r", None, None),
        ("hf://models/o/r/", None, None),
        ("hf://o/r@v1.0", None, "v1.0"),
        ("hf://o/r@release/1.0", None, "release/1.0"),
        ("hf://o/r@refs/pr/3", None, "refs/pr/3"),
        ("hf://o/r@refs/pr/3/onnx/m.onnx", "onnx/m.onnx", "refs/pr/3"),
        ("hf://models/o/r@a%2Fb/m.ort", "m.ort", "a/b"),
        ("hf://o/r/onnx/m.onnx@a/b", "onnx/m.onnx", "a/b"),
        ("https://huggingface.co/o/r", None, None),
        ("https://huggingface.co/o/r/blob/v1/onnx/m.onnx", "onnx/m.onnx", "v1"),
    ],
)
def test_each_form_of_address(address, file, revision):
    assert parse_address(address) == ("o/r", file, revision)


@given(st.sampled_from(["", "onnx/m.onnx", "model.safetensors"]), st.text("av1./-", min_size=1))
def test_an_address_that_the_hub_writes_is_read_back(file, revision):
    from huggingface_hub import HfUri

    address = HfUri(type="model", id="o/r", revision=revision, path_in_repo=file).to_uri()
    assert parse_address(address) == ("o/r", file or None, revision)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://datasets/o/r", "got the dataset"),
        ("hf://o/r@main/m.pkl", "holds no code"),
        ("https://hf.co/o", "OWNER/REPO"),
    ],
)
def test_an_address_of_no_model_is_refused(address, cause):
    with pytest.raises(InvalidInput, match=cause):
        rowcall.load(address)


def steps(*kinds, first=""):
    types = [kind if "." in kind else f"sentence_transformers.models.{kind}" for kind in kinds]
    return [{"type": kind, "path": str(n) if n else first} for n, kind in enumerate(types)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


NETWORK, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
USUAL = {
    "modules.json": steps("Transformer", "Pooling", "Normalize"),
    "1/config.json": {"pooling_mode": "mean"},
}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (NETWORK, {"modality_config": {"message": {"method": "forward"}}}, "modality_config.message"),
        (NETWORK, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (NETWORK, {"transformer_task": "fill-mask"}, "transformer_task"),
        (NETWORK, {"processing_kwargs": {"text": {"truncation": False}}}, "text.truncation = False"),
        (NETWORK, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (NETWORK, {"tokenizer_name_or_path": "o/r"}, "tokenizer_name_or_path"),
        (NETWORK, {"max_seq_length": "8"}, "max_seq_length = '8'"),
        ("sentence_xlnet_config.json", {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        (NETWORK, {"query_length": 4}, "query_length"),
        ("adapter_config.json", {"peft_type": "LORA"}, "has an adapter"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("1/config.json", {"pooling_mode": "median"}, "expected a pooling"),
        ("2/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("modules.json", steps("custom.Transformer", "Pooling"), "steps 'custom.Transformer'"),
        ("modules.json", steps("Transformer", "Normalize", "Pooling"), "in this order"),
        ("modules.json", steps("Transformer", "Pooling", first="0_BERT"), "got one in 0_BERT"),
        ("modules.json", steps("Transformer"), "no Pooling step"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(tmp_path, name, content, cause):
    write(text_folder(tmp_path), USUAL | {name: content})
    with pytest.raises(ModelError, match=cause):
        rowcall.load(tmp_path)


@given(
    st.sampled_from([NETWORK, MODEL, "1/config.json", "2/config.json"]),
    st.text("xyz_", min_size=1),
    st.integers(),
)
def test_no_unknown_setting_is_passed_over(tmp_path_factory, name, key, value):
    folder = text_folder(tmp_path_factory.mktemp("m"))
    write(folder, USUAL | {name: {key: value}})
    with pytest.raises(ModelError, match=f"{name}: rowcall cannot follow {key} = {value}"):
        rowcall.load(folder)


@pytest.fixture
def bert(tmp_path):
    import transformers

    text_folder(tmp_path / "words")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "words/tokenizer.json"), pad_token="[PAD]"
    )
    tokenizer.save_pretrained(tmp_path / "bert")
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        tmp_path / "bert"
    )
    return str(tmp_path / "bert")


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {NETWORK: {}, "sentence_distilbert_config.json": {"max_seq_length": 5}},
        {NETWORK: {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 5}}},
        {NETWORK: {"max_seq_length": None, "processor_kwargs": {"model_max_length": 5}, "model_args": {}}},
        {NETWORK: {"processing_kwargs": {"common": {"max_length": 5}, "text": {"max_length": 9}}}},
        {
            "tokenizer_config.json": {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "pad_token": "[PAD]",
                "max_len": 5,
            }
        },
    ],
)
def test_each_way_to_state_a_length_is_read_as_the_library_reads_it(bert, tmp_path, files):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(bert, device="cpu").save(str(tmp_path / "m"), create_model_card=False)
    write(tmp_path / "m", files)
    model, expected = (
        rowcall.load(tmp_path / "m"),
        SentenceTransformer(str(tmp_path / "m"), device="cpu").encode(TEXTS),
    )
    assert model.traits.count_tokens(TEXTS[:1]) == 5
    np.testing.assert_allclose(model.run({"text": np.array(TEXTS, object)})["embedding"], expected, atol=1e-5)
