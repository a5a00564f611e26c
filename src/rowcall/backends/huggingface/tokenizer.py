"""Text to token ids, as the model's files say."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from rowcall.backends.huggingface.sentence_config import SentenceConfig
from rowcall.errors import InvalidInput, ModelError, needs_extra
from rowcall.models.model_files import ModelFiles
from rowcall.wire.codec import PROMPT

with needs_extra("text", "A text model"):
    import tokenizers

    from rowcall.backends.huggingface.long_texts import Shortener

_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
)
_COUNT_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")  # their first positions are unused
_NO_LIMIT = 1 << 20
# transformers' tokenizers that tell the two texts of a pair apart, and keep that from the network.
WITHOUT_TYPES = (
    *("TokenizersBackend", "PreTrained", "Albert", "BigBird", "DistilBert", "Funnel", "Herbert", "RemBert"),
    *("RoFormer", "Splinter", "XLNet"),
)


@dataclass
class Tokenizer:
    backend: Any  # it pads nothing and cuts at `limit`
    limit: int
    padding: int
    prompt: str
    lower: bool
    prompts: Mapping[str, str]
    pools_prompt: bool
    gives_types: bool = True  # or else the network gets both texts of a pair as one type
    #: For a classifier: whether a text over the limit is cut, or refused. None for other models.
    truncate: bool | None = None

    def encode(self, texts: list[str], config: str = "") -> list[Any]:
        prompt = self._prompt_of(config) if config else self.prompt
        return list(self.backend.encode_batch_fast([self.prepared(prompt + text) for text in texts]))

    def prepared(self, text: str) -> str:
        """What the backend is given. Of a long text, it is little more than the part that is kept."""
        return self._shortener.shorten(text.lower() if self.lower else text)

    def count(self, texts: list[str], config: str = "") -> int:
        return sum(map(len, self.encode(texts, config)))

    def facts(self) -> list[object]:
        """All that decides the ids."""
        return [self.backend.to_str(), self.padding, self.prompt, self.lower, *["cut"] * bool(self.truncate)]

    def _prompt_of(self, config: str) -> str:
        if not config.startswith(PROMPT):
            raise InvalidInput(f"expected no config, or {PROMPT!r} and a text, got {config[:40]!r}")
        if config != PROMPT and not self.pools_prompt:
            raise InvalidInput(
                "expected no prompt, since rowcall cannot leave it out of this model's pooling"
            )
        return config.removeprefix(PROMPT)

    @cached_property
    def _shortener(self) -> Shortener:
        return Shortener(self.backend, self.limit)

    def __reduce__(self) -> tuple[object, ...]:
        return Tokenizer, tuple(getattr(self, field.name) for field in fields(self))


def read_tokenizer(
    files: ModelFiles,
    config: dict[str, Any],
    sentence: SentenceConfig,
    *,
    by_transformers: bool,
    overlap: float = 0,
) -> Tokenizer:
    """transformers lets tokenizer_config.json overrule tokenizer.json, so its models get its reading.

    `overlap` is the share of the limit by which the pieces of a cut text overlap.
    """
    settings = files.json("tokenizer_config.json", optional=True)
    padding = config.get("pad_token_id") or 0
    positions = config.get("max_position_embeddings") or config.get("n_positions") or -1
    positions = positions if positions > 0 else _NO_LIMIT
    positions -= padding + 1 if config.get("model_type") in _COUNT_FROM_PADDING else 0
    stated = sentence.limit or settings.get("model_max_length", settings.get("max_len"))  # its older name
    limit = int(min(stated or _NO_LIMIT, positions))
    try:
        if files.has("tokenizer.json") and not by_transformers:
            backend = tokenizers.Tokenizer.from_buffer(files.read("tokenizer.json"))
            names = settings.get("model_input_names") or _default_inputs(config | settings)
        else:
            whole = _from_transformers(files)
            backend, names = whole.backend_tokenizer, whole.model_input_names
    except (ValueError, OSError, AttributeError) as error:
        raise ModelError(f"cannot read the tokenizer in {files.path.parent}: {error}") from error
    # The file's own padding and limit are whatever its author's last call left there.
    backend.no_padding()
    backend.enable_truncation(
        limit, stride=int(limit * overlap), direction=settings.get("truncation_side", "right")
    )
    gives_types = "token_type_ids" in names
    prompts, pools_prompt = sentence.prompts, sentence.pools_prompt
    return Tokenizer(
        backend, limit, padding, sentence.prompt, sentence.lower, prompts, pools_prompt, gives_types
    )


def _default_inputs(settings: dict[str, Any]) -> list[str]:
    name = str(settings.get("tokenizer_class") or settings.get("model_type"))
    kind = name.removesuffix("Fast").removesuffix("Tokenizer").replace("_", "").lower()
    return [] if kind in map(str.lower, WITHOUT_TYPES) else ["token_type_ids"]


def _from_transformers(files: ModelFiles) -> Any:
    with needs_extra("torch", "A model without a tokenizer.json"):
        import transformers

    with tempfile.TemporaryDirectory() as folder:  # so that it reads just the bytes that were read here
        for name in filter(files.has, _FILES):
            Path(folder, name).write_bytes(files.read(name))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
