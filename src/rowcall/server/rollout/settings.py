"""The keys of rowcall.toml that steer a model's rollout."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

_Version = Annotated[int, Meta(ge=0)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class CanaryRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: _Version
    share: _Share
    #: Requests with one value of this header all go to one version.
    header: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]+\Z")] = "Rowcall-Sticky"


class PromotionRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The last three say what agreement means, as in `compare`."""

    min_agreement: _Share = 0.99
    rows: Annotated[int, Meta(ge=1, le=1_000_000)] = 10_000
    tolerance: Annotated[float, Meta(ge=0, le=1e300)] = 1e-4
    task: Literal["auto", "classification", "multilabel", "regression"] = "auto"
    output: str | None = None


class RolloutSettings(msgspec.Struct, frozen=True):
    default_version: _Version | None = None
    shadow: _Version | None = None
    canary: CanaryRule | None = None
    promote: PromotionRule | None = None

    def __post_init__(self) -> None:
        if self.promote and self.default_version is None:
            raise ValueError("promote needs default_version: without it, the newest version answers at once")


KEYS = RolloutSettings.__struct_fields__
NO_SETTINGS = RolloutSettings()
