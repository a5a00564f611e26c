from types import SimpleNamespace

import numpy as np
import pytest

from tests.serving import Running


@pytest.fixture
def serve():
    """Starts servers on threads of this process, so that a test can hold their models up."""
    started = []

    def start(model, **options):
        started.append(Running(model, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture(scope="session")
def churn():
    """A pipeline on a table with a category and gaps, some of its rows as records, and its own answers."""
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    random = np.random.default_rng(0)
    frame = pd.DataFrame({"tenure": random.normal(size=90), "plan": random.choice(["free", "pro"], 90)})
    target = np.where(frame["tenure"] > 0.5, "stays", np.where(frame["plan"] == "pro", "pauses", "leaves"))
    frame.loc[1, "tenure"] = np.nan
    columns = make_column_transformer(
        (SimpleImputer(), ["tenure"]), (OneHotEncoder(handle_unknown="ignore"), ["plan"])
    )
    model, rows = make_pipeline(columns, LogisticRegression()).fit(frame, target), frame[:4]
    records = rows.astype(object).where(rows.notna(), None).to_dict("records")
    return SimpleNamespace(
        model=model,
        frame=rows,
        records=records,
        labels=list(model.predict(rows)),
        scores=model.predict_proba(rows),
    )
