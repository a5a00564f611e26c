"""A long text is shortened before it is tokenized. The reference is the tokenizer, given all of it."""

import random
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors

from rowcall.backends.huggingface.long_texts import Shortener
from rowcall.backends.huggingface.tokenizer import Tokenizer

LIMIT = 24
KINDS = ("wordpiece", "byte_level", "digit_groups", "one_word_bpe", "unigram")
SPECIAL = ["[UNK]", "[CLS]", "[SEP]", AddedToken("<mask>", lstrip=True, special=True)]
WORDS = "the cat sat on a mat and then there was another rather catty matter , . 2024 7 café".split()  # noqa: SIM905
CHINESE = ["天气", "很好", "我们", "今天", "去", "公园", "的"]


def prose(size, seed=0, words=WORDS, space=" "):
    return space.join(random.Random(seed).choices(words, k=size))[:size]


def chinese(size, seed=0):
    return prose(size, seed, CHINESE, "")


def model_of(kind):
    """With a vocabulary that is written out, since training one is not repeatable."""
    stems = [*WORDS, *CHINESE, "1234567", "abab", "aaaaaaa", "    "]
    stems += [f" {word}" for word in WORDS]
    if kind in ("byte_level", "digit_groups"):
        spell = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str
        stems = [spell(stem)[0][0] for stem in stems]
    else:
        stems = [stem.replace(" ", "▁") for stem in stems]
    merges = list(dict.fromkeys((stem[:n], stem[n]) for n in range(1, 8) for stem in stems if n < len(stem)))
    merges.insert(merges.index(("a", "a")) + 1, ("aa", "aa"))
    pieces = list(dict.fromkeys(["[UNK]", "[CLS]", "[SEP]", *"".join(stems), *map("".join, merges)]))
    if kind == "unigram":
        return models.Unigram([(piece, -3 - n / 70) for n, piece in enumerate(pieces)], unk_id=0)
    pieces += [f"##{piece}" for piece in pieces if kind == "wordpiece"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    if kind == "wordpiece":
        return models.WordPiece(vocabulary, unk_token="[UNK]")
    return models.BPE(vocabulary, merges, unk_token="[UNK]", fuse_unk=True)


def backend_of(kind):
    backend = tokenizers.Tokenizer(model_of(kind))
    if kind == "wordpiece":
        backend.normalizer, backend.pre_tokenizer = (
            normalizers.BertNormalizer(),
            pre_tokenizers.BertPreTokenizer(),
        )
    elif kind == "unigram":
        backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" +"), " ")])
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    elif kind == "one_word_bpe":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        digits = [pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")] * (kind == "digit_groups")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(False)])
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return backend


@cache
def tokenizer_of(kind, side):
    backend = backend_of(kind)
    backend.enable_truncation(LIMIT, direction=side)
    return Tokenizer(backend, LIMIT, 0, "", False, {}, True)


def assert_same_tokens(tokenizer, text):
    (got,), expected = tokenizer.encode([text]), tokenizer.backend.encode(text)
    assert (got.ids, bool(got.overflowing)) == (expected.ids, bool(expected.overflowing))
    assert tokenizer.count([text]) == len(expected)


UNITS = [" ", "a", "ab", "1234567", "\0", "\n ", "\u0301", "🙂", "[SEP]", "<mask>", "天"]
SIZES = st.sampled_from([1, 3, 99, 101, 1217, 5000, 25_003])
PIECES = st.one_of(
    st.builds(lambda unit, size: unit * max(1, size // len(unit)), st.sampled_from(UNITS), SIZES),
    st.builds(prose, SIZES, st.integers(0, 9)),
    st.builds(chinese, SIZES, st.integers(0, 9)),
)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(st.lists(PIECES, min_size=2, max_size=5).map("".join))
def test_any_text_keeps_its_tokens(kind, side, text):
    assert_same_tokens(tokenizer_of(kind, side), text)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_tokens_that_depend_on_the_far_end_are_kept(kind, side):
    for text in (
        "a" * 30_001,
        "1234567" * 4301,
        " " * 30_000 + "<mask> cat",
        "ca" + "\0" * 9000 + " " + "\0" * 30_000 + "t",
    ):
        assert_same_tokens(tokenizer_of(kind, side), text)


def longest_tokenized(monkeypatch, kind, side, text):
    sizes, tokens = [], Shortener._tokens
    monkeypatch.setattr(
        Shortener, "_tokens", lambda self, head: sizes.append(len(head)) or tokens(self, head)
    )
    return max(len(Shortener(tokenizer_of(kind, side).backend, LIMIT).shorten(text)), *sizes)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", [prose, chinese])
def test_little_of_a_long_text_is_tokenized(monkeypatch, kind, side, make):
    assert longest_tokenized(monkeypatch, kind, side, make(20_000) * 200) < 2000


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("unit", ["a", " "])
def test_a_long_run_that_gives_few_tokens_is_read_in_pieces(monkeypatch, side, unit):
    text = f"the cat {unit * 200_000} sat on a mat"
    assert longest_tokenized(monkeypatch, "wordpiece", side, text) < 40_000
    assert_same_tokens(tokenizer_of("wordpiece", side), text)
