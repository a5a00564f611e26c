"""Token classifiers, held against transformers' pipeline."""

import os

import pytest

import rowcall
from tests.tiny_bert import TAGS, pipeline_entities, tiny_bert

pytestmark = pytest.mark.slow

NER = "dslim/bert-base-NER"
TEXTS = [
    "🙂 Zoë Müller-Wohlfahrt flew from São Paulo to 東京 with Lufthansa.",
    "",
    " \n",
    "no names [SEP] here",
]


def entities(model, texts):
    with rowcall.Engine(model) as engine:
        return engine.predict({"text": texts})["entities"].tolist()


def test_a_real_model_gives_offsets_in_characters():
    repeats = 60 if os.environ.get("ROWCALL_TEST_ALL") else 1  # 60 put the names beyond its 512 tokens
    texts = [*TEXTS, "It rained all day, and nobody came. " * repeats + "Then Ada Lovelace left London."]
    found = entities(f"hf://{NER}", texts)
    assert found == pipeline_entities(NER, texts, 512)
    written = [
        [text[each["start"] : each["end"]] for each in row] for text, row in zip(texts, found, strict=True)
    ]
    assert {"São Paulo", "Lufthansa"} < set(written[0]) and written[-1] == ["Ada Lovelace", "London"]


@pytest.mark.parametrize("seed", range(2))
def test_random_tags_are_grouped_and_merged_across_windows_as_the_pipeline_does(tmp_path, seed):
    folder = tiny_bert(tmp_path, "Token", seed, TAGS)
    texts = [*TEXTS, " ".join(f"Item {n}, unbelievably ☃." for n in range(40))]
    found = entities(folder, texts)
    assert found == pipeline_entities(folder, texts) and len(found[-1]) > 20


def test_its_signatures_and_a_text_that_is_too_long(tmp_path):
    model = rowcall.load(tiny_bert(tmp_path, "Token", 0, TAGS))
    raw = model.signatures["raw"]
    assert [spec.name for spec in model.signature.outputs] == ["logits"]
    assert list(map(str, raw.inputs + raw.outputs)) == ["text: str [?]", "entities: json [?]"]
    assert (
        model.methods["raw"].independence == "independent"
        and "same answers" in model.methods["raw"].independence_reason
    )
    with rowcall.Engine(model) as engine:
        long, short = engine.submit(["a " * 50_001]), engine.submit(["Oslo"])
        with pytest.raises(rowcall.InvalidInput, match="at most 100,000 characters"):
            long.result()
        assert short.result()["entities"].shape == (1,)
