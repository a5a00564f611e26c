"""What an endpoint tells its observers, on the main path and on the fast path."""

from tests.graphs import save, times
from tests.serving import first_value, post, row, until


def test_each_answered_request_is_seen_once_and_a_failing_observer_costs_no_answer(serve, tmp_path, caplog):
    server, seen = serve(save(tmp_path, times(2))), []
    client, endpoint = server.connect(), server.repository.defaults["m"]
    endpoint.observers += [lambda _: 1 / 0, seen.append]
    assert client.ask(post(row(0, width=3))).status == 400
    sent = 0
    while not any(len(each.calls) > 1 for each in seen):  # until the fast path has joined some
        assert sent < 4000
        client.send(b"".join(post(row(value)) for value in range(sent, sent + 4)))
        assert [first_value(client.read()) for _ in range(4)] == [2 * n for n in range(sent, sent + 4)]
        sent += 4
    until(lambda: sum(len(each.calls) for each in seen) == sent)
    assert sorted(value for each in seen for value in each.inputs["x"][:, 0]) == list(range(sent))
    for each in seen:
        assert (each.outputs["y"] == 2 * each.inputs["x"]).all() and each.handle.version == "1"
        assert list(each.rows) == [1] * len(each.inputs["x"]) and each.seconds > 0
    assert "an observer of m failed with ZeroDivisionError" in caplog.text
