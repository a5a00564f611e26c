"""Which library wrote a booster's file, from its first bytes. It may have any suffix, or none."""

import re
from pathlib import Path

#: XGBoost's binary format: 136 bytes of parameters, then the objective's name after its length.
OLD_XGBOOST = re.compile(rb"(binf)?.{136}.\0{7}(binary|count|multi|rank|reg|survival):", re.DOTALL)
_STARTS = {
    # XGBoost sorts its keys. What `save_config` writes has a learner too, but no attributes.
    "xgboost": re.compile(
        rb'\s*\{\s*"learner"\s*:\s*\{\s*"attributes"|\{L\0{7}\x07learner\{L\0{7}\nattributes'
    ),
    "lightgbm": re.compile(rb"tree\r?\nversion=v\d+\r?\nnum_class="),
    "catboost": re.compile(rb"CBM1"),
}


def library_of(path: object) -> str | None:
    try:
        if not isinstance(path, Path) or not path.is_file():  # reading a pipe would take its bytes
            return None
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return None
    if OLD_XGBOOST.match(start):
        return "xgboost"
    return next((library for library, pattern in _STARTS.items() if pattern.match(start)), None)
