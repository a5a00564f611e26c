from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xgboost

from tests.server.conftest import serve  # noqa: F401


@pytest.fixture(scope="session")
def loans(tmp_path_factory):
    """A booster's file, some rows with a category and gaps, and the library's own answers for them."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"income": random.normal(size=400), "age": random.integers(18, 80, 400)})
    frame["plan"], frame["debt"] = pd.Categorical(random.choice([*"abcd"], 400)), random.normal(size=400)
    late = (
        frame["debt"] - frame["income"] + (frame["plan"] == "b") + frame["age"] / 40 > random.random(400) * 3
    )
    frame.loc[::7, "income"] = np.nan
    model = xgboost.XGBClassifier(n_estimators=8, max_depth=3, enable_categorical=True, n_jobs=1)
    model.fit(frame, late).save_model(path := tmp_path_factory.mktemp("loans") / "late.ubj")
    rows = frame[:60]
    right = model.get_booster().predict(xgboost.DMatrix(rows, enable_categorical=True), pred_contribs=True)
    return SimpleNamespace(
        path=path,
        frame=rows,
        records=rows.astype(object).where(rows.notna(), None).to_dict("records"),
        late=late[:60].astype(int).to_numpy(),
        scores=model.predict_proba(rows)[:, 1],
        base=right[:, -1],
        contributions=right[:, :-1],
    )
