import pytest


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWCALL_OPTIMIZE_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def search(store, monkeypatch):
    """`search(*candidates)` makes these the only ones, and returns the list of those that get tried.

    The last that passes is kept whatever the clock says, and trials run in this process unless `child`.
    """
    from rowcall.optimizers import child as children
    from rowcall.optimizers import search, trial

    def use(*candidates, child=False, margin=0):
        tried = []

        def run(model, candidate, rows, bounds, folder):
            tried.append(candidate.name)
            if child:
                return children.trial_in_child(model, candidate, rows, bounds, folder)
            folder.mkdir()
            return trial.run_trial(model, candidate, rows, bounds, folder)

        monkeypatch.setattr(search, "CANDIDATES", candidates)
        monkeypatch.setattr(search, "MARGIN", margin)
        monkeypatch.setattr(search, "trial_in_child", run)
        monkeypatch.setattr(trial, "_ROUND_SECONDS", 0.001)
        return tried

    return use
