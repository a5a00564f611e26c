"""A second model, "r", whose rollout keeps changing. Each answer must be that of the version it names."""

import time

from tests.serving import get, post
from tests.soak.protocols import FORMS, PATIENCE, client_for, connect
from tests.soak.versions import COUNT, model_bytes, some_rows

SHADOW, NEWEST = 0, COUNT - 1  # the shadow never answers a request that names no version
PATH = "/models/r/rollout"


class Rollout:
    """One thread edits. A request that is sent now may be answered by any version in `history[settled:]`."""

    def __init__(self, folder, other_tables):
        self._other_tables = other_tables
        self.config, self.history, self.settled, self.pinned = folder / "rowcall.toml", [], 0, None
        for number in range(COUNT):
            (folder / f"r/{number}").mkdir(parents=True)
            (folder / f"r/{number}/model.onnx").write_bytes(model_bytes(number, ballast=1))
        self.edit(1, 2, False)

    def edit(self, pinned, canary, promotes):
        """No two versions agree, so only a rule that asks for no agreement promotes."""
        self.pinned, self.mark = pinned, len(self.history) / 1e9  # shows when this edit has applied
        self.history.append({pinned, canary, *[NEWEST] * promotes})
        (draft := self.config.with_name(".config")).write_text(f"""
            {self._other_tables}
            [models.r]
            source = "r"
            processes = false
            workers = 1
            default_version = {pinned}
            shadow = {SHADOW}
            canary = {{ version = {canary}, share = 0.3 }}
            promote = {{ min_agreement = {0 if promotes else 1}, rows = 1, tolerance = {self.mark} }}
        """)
        draft.replace(self.config)


def call(server, random, _):
    rollout = server.rollout
    for form in random.permutation(FORMS):
        named = str(random.integers(COUNT)) if random.random() < 0.2 else ""
        with client_for(server, form, "r", named) as client:
            since, run = rollout.settled, [some_rows(random, rows) for rows in random.choice([1, 1, 7], 4)]
            for inputs in run:
                client.send(inputs)
            for inputs in run:
                outputs = client.receive()
                allowed = {int(named)} if named else set().union(*rollout.history[since:])
                server.versions.check(allowed & {int(outputs["version"])}, inputs, outputs)
                server.count("answers checked in a rollout")


def roll(server, random, over):
    """Edit the default and the canary, let the shadows work, and sometimes promote and roll back by hand."""
    rollout, deadline = server.rollout, time.monotonic() + PATIENCE
    pinned = random.choice([number for number in range(1, NEWEST) if number != rollout.pinned])
    rollout.edit(int(pinned), int(random.integers(1, COUNT)), random.random() < 0.5)
    with connect(server) as client:
        while client.ask(get(PATH)).json["promote"]["tolerance"] != rollout.mark:
            assert time.monotonic() < deadline, "the edit did not apply"
            time.sleep(0.05)
        rollout.settled = len(rollout.history) - 1
        server.count("edits of the rollout")
        over.wait(2 * random.random())
        for each in client.ask(get(PATH)).json["versions"]:
            # No request fails. A withdrawal by hand outlasts an edit that goes back.
            assert each["state"] != "withdrawn" or each["reason"] == "rolled back by hand", each
            if figures := each["shadow"]:
                assert (figures["errors"], figures["disagreements"]) == (0, figures["rows"]), each
                server.count("rows that a shadow compared", figures["rows"])
            server.count("versions promoted on evidence", each["reason"].startswith("promoted:"))
        if random.random() < 0.5:
            rollout.history[-1].add(NEWEST)
            if client.ask(post({"action": "promote"}, path=PATH)).status == 200:
                over.wait(random.random())
                assert client.ask(post({"action": "rollback"}, path=PATH)).status == 200
                server.count("promotions by hand")
