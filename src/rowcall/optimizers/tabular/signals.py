"""The two ways in which work goes back to the model's library. None of them reaches a caller."""


class Unsupported(Exception):
    """The model, or a step of it, is not on the allow-list. The text says why."""

    step: str | None = None  # the name of that step


class Mismatch(Exception):
    """The kernel and the library disagree."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def name_of(estimator: object, library: str) -> str:
    """Its class's name, for an allow-list. A subclass or a patched object gets a name that is on none."""
    kind = type(estimator)
    if kind.__module__.partition(".")[0] != library:
        return f"{kind.__module__}.{kind.__name__}"
    patched = any(callable(getattr(kind, name, None)) for name in getattr(estimator, "__dict__", ()))
    return f"a patched {kind.__name__}" if patched else kind.__name__
