"""What every protocol decodes a request to, and what a codec may know."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from rowcall.errors import InvalidInput
from rowcall.models.row_axis import RowAxis
from rowcall.models.traits import Traits
from rowcall.tensors import Signature, Tensors, size_in_bytes
from rowcall.tensors.explanations import Explanations
from rowcall.tensors.methods import DEFAULT, Signatures
from rowcall.wire import json_text

Body = bytes | memoryview
Reply = tuple[bytes, Sequence[bytes]]  # the JSON, which may be empty, and the binary parts after it

# What a codec asks of a hub model, as the start of a `config`. The cache is keyed by the config too.
PROMPT = "prompt:"  # then the text that replaces the default prompt
LOGITS = "logits:"  # scores before the activation; then the most tokens of a document, or nothing
UNCUT = ":uncut"  # may end that: a pair over the model's limit is refused

SLOW_BYTES = 1 << 18  # from this size up, converting values one by one takes milliseconds
SLOW_COPY = 4 << 20  # the same, for copying or casting whole arrays
_SLOW_NUMBERS, _SLOW_STRINGS = 1 << 15, 1 << 12  # the same, in values to encode


class DecodedRequest(msgspec.Struct, gc=False):
    inputs: Tensors
    outputs: dict[str, bool] | None = None  # the outputs asked for, and whether each is returned as binary
    binary: bool = False  # whether outputs are returned as binary, if none is named
    id: str | None = None
    timeout: float | None = None
    top: dict[str, int] | None = None  # the outputs to return as their best classes, and how many classes
    config: str = ""
    tokens: int = 0  # in the input texts, for a protocol that reports usage
    records: int = 0  # for a protocol of records, with what goes around the rows of its reply
    envelope: Any = None
    method: str = DEFAULT  # the one that is to answer
    booleans: Collection[str] = ()  # the fields that came as booleans, for the reasons
    is_reduced: bool = False  # the reply holds only each row's best classes
    kept: Tensors | None = None  # the fields of its records that pass through

    def wants_binary(self, output: str) -> bool:
        return self.binary if self.outputs is None else self.outputs[output]

    def is_slow_to_encode(self, outputs: Tensors) -> bool:
        """Whether the reply is too large to encode on an event loop."""
        for name, array in (outputs | self.kept if self.kept else outputs).items():
            if array.dtype.hasobject:
                if array.size > _SLOW_STRINGS or size_in_bytes({name: array}) > SLOW_COPY:
                    return True
            elif array.size > _SLOW_STRINGS and (
                self.top
                or array.nbytes > SLOW_COPY
                or (array.size > _SLOW_NUMBERS and not self.wants_binary(name))
            ):
                return True
        return False


class ModelInfo(Protocol):
    """What a codec may know about one method of a model's version.

    `match` and `decode` get the default method, and `encode` gets the one that `decode` named.
    """

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...

    @property
    def signature(self) -> Signature: ...

    @property
    def classes(self) -> Sequence[object] | None: ...

    @property
    def row_axis(self) -> RowAxis: ...

    @property
    def traits(self) -> Traits: ...

    @property
    def keep(self) -> Sequence[str]:
        """The fields of a record that pass through."""

    @property
    def choices(self) -> Signatures:
        """The methods that a request can pick by its inputs."""

    @property
    def explanations(self) -> Explanations | None:
        """Once a request has been for the method `explain`."""

    def method(self, name: str) -> "ModelInfo": ...


class ModelSchema(NamedTuple):
    """As JSON Schema: a route's body, reply and query parameters, where those depend on the model."""

    takes: object
    gives: object
    query: Mapping[str, object] = {}
    files: Mapping[str, object] = {}  # other bodies that it takes, by media type


class ErrorReply(msgspec.Struct):
    error: str


class JsonCodec:
    """How an HTTP API reads a typed JSON body and writes an error. An API with other forms overrides it."""

    explains = False  # its requests are for the method `explain`
    error_type: Any = ErrorReply  # what `encode_error` writes
    max_objects: float = math.inf  # the server sets it on a copy, for a compressed body

    def parse(self, body: Body, kind: Any) -> Any:
        """The body as a value of the msgspec type `kind`."""
        try:
            return msgspec.json.decode(body or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidInput(f"expected a JSON object with this route's fields: {error}") from None

    def match(self, body: Any, json_size: int | None, model: ModelInfo, templates: Any) -> Any:
        """See `InferenceCodec`. By default, no request takes the fast path."""

    def encode_error(self, status: int, message: str) -> tuple[int, Reply]:
        """The HTTP status and the body that tell this API's clients about an error."""
        return status, (json_text.encode(ErrorReply(message)), ())
