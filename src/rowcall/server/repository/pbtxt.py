"""Protobuf's text format, read without a schema, so that every key can be named."""

from typing import Any

from google.protobuf.text_format import Tokenizer

Message = dict[str, list[Any]]  # every field is a list, of messages or of values as text


def parse(text: str) -> Message:
    """Raises protobuf's `ParseError`, which has the line and the column."""
    return _message(Tokenizer(text.splitlines()), "")


def _message(tokens: Any, end: str) -> Message:
    message: Message = {}
    while tokens.token != end:
        values = message.setdefault(tokens.ConsumeIdentifier(), [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens))
        _ = tokens.TryConsume(",") or tokens.TryConsume(";")
    tokens.NextToken()
    return message


def _value(tokens: Any) -> Message | str:
    token: str = tokens.token
    if token.startswith(("'", '"')):
        return str(tokens.ConsumeString())
    if token not in ("{", "<") and not token.lstrip("+-.")[:1].isalnum():
        raise tokens.ParseError("expected a value")
    tokens.NextToken()
    return _message(tokens, "}" if token == "{" else ">") if token in ("{", "<") else token
