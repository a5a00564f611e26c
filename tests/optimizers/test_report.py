"""`rowcall.optimize`, and the commands."""

import json
import re

import numpy as np
import pyarrow.csv
import pytest

import rowcall
from rowcall import InvalidInput
from tests import serving
from tests.jobs.harness import command
from tests.optimizers.harness import ROWS, WEIGHTS, OnnxHalfOnCpu, answer, linear

LABELS = np.where(np.arange(300) % 10, (ROWS @ WEIGHTS).argmax(1), (ROWS @ WEIGHTS).argmin(1))


@pytest.fixture
def data(tmp_path):
    columns = {f"x{n}": ROWS[:, n] for n in range(8)}
    pyarrow.csv.write_csv(pyarrow.table({**columns, "kind": LABELS}), tmp_path / "data.csv")
    return tmp_path / "data.csv"


@pytest.fixture
def named(tmp_path, store):
    """A model whose file also gives the command a candidate that runs, and is kept, on any CPU."""
    (tmp_path / "named.py").write_text(
        "from rowcall.optimizers import search\n"
        "from rowcall.optimizers.candidates.openvino import OpenVino\n"
        "search.CANDIDATES, search.MARGIN = [OpenVino('float32'), search.CANDIDATES[-1]], 0\n"
        f"model = {str(linear(tmp_path))!r}\n"
    )
    return f"{tmp_path}/named.py:model"


def test_a_rejected_candidate_has_its_speed_difference_and_metrics_too(search, tmp_path, data):
    search(OnnxHalfOnCpu())
    report = rowcall.optimize(linear(tmp_path), data, label="kind", max_difference=1e-6)
    (trial,) = report.candidates
    assert re.fullmatch(
        r"On 300 rows, 'scores' differs by up to 0.00\d+ and keeps [\d.]+% of labels", trial.difference
    )
    assert (report.kept, trial.status) == ("original", "rejected") and min(trial.speedups) > 0
    assert report.metrics["original"]["accuracy"] == 0.9
    assert report.metrics[trial.candidate]["accuracy"] == pytest.approx(0.9, abs=0.01)
    assert report.metrics[trial.candidate]["log_loss"] != report.metrics["original"]["log_loss"]
    np.testing.assert_allclose(answer(report.model, ROWS), ROWS @ WEIGHTS, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loaded", [False, True])
def test_a_tabular_model_s_candidate(loaded, caplog):
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(5, random_state=0).fit(ROWS, LABELS)
    model = rowcall.load(forest) if loaded else forest
    with caplog.at_level("INFO", "rowcall"):
        report = rowcall.optimize(model, {"X": ROWS, "kind": LABELS}, level="exact", label="kind")
    assert caplog.messages.count("X <- 'X'") == 1
    assert report.notes[0] == "tabular: kept. On 300 rows, its answers are identical to the original's."
    assert (report.kept, report.candidates[0].rows) == ("tabular", 300)
    assert [r["accuracy"] for r in report.metrics.values()] == [forest.score(ROWS, LABELS)] * 2
    assert np.array_equal(answer(report.model, ROWS), forest.predict(ROWS))


def test_a_model_with_no_candidates_says_so(caplog):
    report = rowcall.optimize(np.negative, example=ROWS)
    assert report.notes == ["The model runs as it is: rowcall has no faster form of it."]
    assert np.array_equal(answer(rowcall.load(np.negative, example=ROWS, optimize="fast"), ROWS), -ROWS)
    assert "no faster form" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"level": "auto"}, "level=: expected one of"), ({"label": "y"}, "label= needs data")],
)
def test_wrong_options(tmp_path, options, message):
    with pytest.raises(InvalidInput, match=message):
        rowcall.optimize(linear(tmp_path), **options)


@pytest.mark.slow
def test_the_command_s_result_is_what_inspect_and_serve_use(named, data):
    lines = command("optimize", named, data, "--label", "kind", "--min-agreement", 0.9).stdout.splitlines()
    assert ["accuracy", "0.9000", "0.9000"] in [line.split() for line in lines]
    assert "onnxruntime-float16: unavailable, since it is for a GPU, and the model is on the CPU." in lines
    assert lines[-1] == "The model runs in its openvino-float32 form, checked on the data."
    options = "--optimize", "fast", "--min-agreement", 0.9
    facts = json.loads(command("inspect", named, *options, "--json").stdout)["optimization"]
    assert facts["kept"] == "openvino-float32" and facts["candidates"][0]["differences"][0]["agreement"] == 1
    with serving.command(f"m={named}", *options) as server:
        assert "On 300 rows, " in "".join(server.banner)
        got = answer(rowcall.load(f"http://127.0.0.1:{server.port}/v2/models/m"), ROWS)
    np.testing.assert_allclose(got, ROWS @ WEIGHTS, atol=1e-5)


@pytest.mark.slow
def test_the_jobs_check_on_their_own_data(named, data, tmp_path):
    options = data, "--label", "kind", "--optimize", "fast"
    done = command("evaluate", named, *options, "--json", "--processes")
    assert json.loads(done.stdout)["metrics"]["accuracy"] == 0.9
    assert "runs in its openvino-float32 form, checked on the data" in done.stderr
    # compare's own flag is no bound of the level, so the stored result is found.
    done = command("compare", named, named, *options, "--min-agreement", 1)
    assert done.stderr.count("its openvino-float32 form") == 2 and "trying" not in done.stderr
