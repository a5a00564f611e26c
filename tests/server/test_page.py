"""The status page, in a real browser."""

import signal
import threading

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import rowcall
from rowcall import Signature, TensorSpec
from rowcall.server.capture.capture import Capture
from rowcall.server.request_stats import RequestStats, quantile
from rowcall.server.ui import history
from tests.doubles import WAIT, Scaler
from tests.engine.test_methods import both
from tests.programs import need
from tests.server.repositories import put, with_catalog
from tests.serving import command, get, post, row, until

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def browser():
    path = need("chromium")
    expect.set_options(timeout=1000 * WAIT)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a server's page. It may fetch nothing from elsewhere, and its script may not fail."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))

    def open_page(server, *, form=False):
        page.goto(f"http://127.0.0.1:{server.port}/ui")
        if form:
            page.get_by_text("Try a request").click()
            expect(page.locator(".fields label").first).to_be_visible()
        return page

    yield open_page
    assert (faults, page.title()) == ([], "rowcall")
    page.close()


def figure(page, name):
    return page.locator(f".figures > div:has(dt:text-is('{name}')) dd")


def send(page):
    page.get_by_role("button", name="Send").click()
    return page.locator(".answer > :first-child")


def model_of(run, inputs, outputs):
    signature = Signature([TensorSpec(*each) for each in inputs], [TensorSpec(*each) for each in outputs])
    return rowcall.load(run, signature=signature, independence="independent")


def test_a_hung_or_stopped_server_looks_stale(visit, digits):
    with command(f"m={digits.path}") as server:
        page = visit(server, form=True)
        expect(send(page).locator(".scores .n")).to_have_count(5)
        for number, words in [(signal.SIGSTOP, "nothing within 3 s"), (signal.SIGKILL, "does not answer")]:
            expect(page.locator(".state.good")).to_have_text("ready")
            expect(figure(page, "Answered")).to_have_text("1")
            server.send_signal(number)
            try:
                expect(page.get_by_role("alert")).to_contain_text(words)
                expect(page.locator(".good:visible")).to_have_count(0)
                assert set(page.locator(".figures dd").all_inner_texts()) == {"–"}  # noqa: RUF001
            finally:
                server.send_signal(signal.SIGCONT)


def test_the_figures_cover_minutes_and_count_failures(serve, visit, monkeypatch):
    monkeypatch.setattr(history, "STEP", 100)
    server = serve(Scaler())
    stats, client = server.repository.defaults["m"].stats, server.connect()
    stats.began -= 180
    stats.answered(97, 0.011), stats.answered(3, 0.45)
    assert {client.ask(post(row(-1))).status for _ in range(260)} == {500}
    page = visit(server)  # all this came before the page was opened
    expect(page.locator(".caption")).to_contain_text("The last 3 minutes")
    for name, text in {"Answered": "100", "Failed": "260", "p50": "11 ms", "p99": "470 ms"}.items():
        expect(figure(page, name)).to_have_text(text)
    assert 1 < float(figure(page, "Requests/s").inner_text()) <= 2
    expect(page.locator(".state")).to_have_text("most requests fail")
    assert page.locator("path.failed").bounding_box()["height"] > 20


def test_old_traffic_leaves_the_figures(serve, monkeypatch):
    monkeypatch.setattr(history, "STEP", 0.01)
    monkeypatch.setattr(history, "WINDOW", 0.05)
    client = serve(Scaler()).connect()
    assert client.ask(post(row(1))).status == 200
    until(lambda: client.ask(get("/ui/models")).json[0]["recent"]["answered"] == 0)


def test_quantiles_are_near_the_true_ones():
    stats, times = RequestStats(), np.random.default_rng(0).lognormal(-6, 1.5, 5000)
    assert quantile(stats.latencies, 0.5) is None
    for seconds in times:
        stats.answered(1, seconds)
    for share in (0.5, 0.99):
        assert quantile(stats.latencies, share) == pytest.approx(np.quantile(times, share), rel=0.1)


def test_the_form_of_a_table_model(serve, visit, churn):
    page = visit(serve(churn.model), form=True)
    page.get_by_label("tenure").fill("")  # it is missing in this row
    page.get_by_label("plan").fill(churn.records[1]["plan"])
    expect(send(page).locator("dd").first).to_have_text(churn.labels[1])
    best = float(page.locator(".scores .n").first.inner_text())
    assert best == pytest.approx(churn.scores[1].max(), abs=1e-4)
    page.get_by_label("tenure").fill("1,5")
    expect(send(page)).to_have_text("tenure: expected a number, such as 1.5")


def test_a_large_input_has_a_sample_that_works(serve, visit):
    def run(x, id):
        return {"size": np.full(len(x), x[0].size), "same": id}

    inputs = [("x", "float32", (None, 3, 224, 224)), ("id", "int64", (None,))]
    page = visit(serve(model_of(run, inputs, [(n, "int64", (None,)) for n in ("size", "same")])), form=True)
    page.get_by_label("id int64").fill(str(2**62 + 1))
    expect(send(page).locator("dd")).to_have_text([str(3 * 224 * 224), str(2**62 + 1)])


def test_bytes_beside_other_inputs_are_typed_as_text(serve, visit):
    inputs = [("data", bytes, (None,)), ("times", "int64", (None,))]
    model = model_of(lambda data, times: times * len(data[0]), inputs, [("size", "int64", (None,))])
    page = visit(serve(model), form=True)
    page.get_by_label("times").fill("3")
    expect(send(page).locator("dd")).to_have_text(str(3 * len("text")))


def test_a_file_is_sent_and_nested_answers_stay_text(serve, visit):
    def run(image):
        return [[{"label": MARKUP, MARKUP: {"bytes": len(each)}}] for each in image]

    model = model_of(run, [("image", bytes, (None,))], [("objects", "json", (None,))])
    page = visit(serve(model), form=True)
    picture = {"name": "a.png", "mimeType": "image/png", "buffer": page.screenshot()}
    page.locator("input[type=file][accept='image/*']").set_input_files(picture)
    expect(send(page).locator("td")).to_have_text([MARKUP, f"bytes{len(picture['buffer'])}"])
    expect(page.locator(".answer th")).to_have_text(["label", MARKUP])
    expect(page.locator("img")).to_have_count(1)  # the preview


def test_it_shows_that_it_waits_and_a_slow_answer_replaces_no_later_one(serve, visit):
    gate, entered = threading.Event(), threading.Event()

    def run(x):
        if 1 in x:
            entered.set()
            gate.wait(WAIT)
        return x

    model = model_of(run, [("x", "int64", (None,))], [("y", "int64", (None,))])
    model.thread_safe = True
    page = visit(server := serve(model, workers=2), form=True)
    page.get_by_label("x int64").fill("1")
    send(page)
    expect(page.get_by_role("status")).to_contain_text("Waiting")
    assert entered.wait(WAIT)
    with page.expect_event("requestfailed"):  # the page gives the first one up
        page.get_by_label("x int64").fill("2")
        answer = send(page)
    until(lambda: server.repository.defaults["m"].stats.errors["cancelled"])  # before the model can answer it
    gate.set()
    expect(answer).to_have_text("y2")
    expect(figure(page, "Failed")).to_have_text("1")
    expect(answer).to_have_text("y2")


def test_a_swap_renews_the_form_with_the_raw_signature(serve, visit):
    page = visit(server := serve(Scaler()), form=True)
    expect(send(page)).to_be_visible()
    server.repository.defaults["m"].endpoint.engine.swap(both())
    page.get_by_label("text str").fill("abc")
    expect(page.locator(".fields label")).to_have_count(1)
    expect(page.locator(".answer")).to_be_empty()
    expect(send(page).locator("dd").first).to_have_text("6")


def test_versions_are_in_order_and_each_can_be_tried(serve, visit, tmp_path):
    for version in (1, 2, 10):
        put(tmp_path / f"{version}/model.onnx", version)
    name = MARKUP.replace("=", "&#61;")
    page = visit(serve([f"{name}={tmp_path}"]), form=True)
    expect(page.locator("h2")).to_have_text(name)
    expect(page.locator(".versions button")).to_have_text(["1", "2", "10"])
    expect(page.locator(".versions .pill")).to_have_text(["standby", "standby", "default"])
    page.get_by_label("x float32").fill("[1, 2]")
    expect(send(page).locator("dd")).to_have_text("10, 20")
    page.get_by_role("button", name="2", exact=True).click()
    expect(page.locator(".answer")).to_be_empty()
    expect(send(page).locator("dd")).to_have_text("2, 4")


def test_the_page_asks_for_the_key_once_and_again_when_it_changes(serve, visit):
    server = serve(Scaler(), access={"api_key": "first"})
    page, challenges = visit(server), []
    page.on("response", lambda r: r.status == 401 and challenges.append(r.headers["www-authenticate"]))

    def enter(asked, key):
        page.get_by_label(asked).fill(key)
        page.keyboard.press("Enter")

    expect(page.locator("#login")).to_contain_text("--api-key")
    enter("Enter the server's API key", "wrong")
    enter("refuses that key", "first")
    expect(page.locator(".state")).to_have_text("ready")
    visit(server, form=True)  # the tab keeps the key
    expect(send(page).locator("dd").first).to_have_text("0")
    page.clock.install()
    object.__setattr__(server.access, "api_key", "second")
    expect(page.locator(".state")).to_have_text("unknown")
    refused = len(challenges)
    page.clock.run_for(10_000)
    enter("refuses that key", "second")
    expect(page.locator(".state")).to_have_text("ready")
    # It did not poll in between. Only Basic would make the browser prompt.
    assert challenges == ['Bearer realm="rowcall"'] * refused


CONTRASTS = """() => {
  const parts = (color) => color.match(/[\\d.]+/g).map(Number);
  const linear = (v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
  const light = (rgb) => [0.2126, 0.7152, 0.0722].reduce((sum, w, n) => sum + w * linear(rgb[n] / 255), 0.05);
  const behind = (element) => {
    const color = parts(getComputedStyle(element).backgroundColor);
    return color[3] === 0 ? behind(element.parentElement) : color;
  };
  return [...document.body.querySelectorAll("*")].filter((each) => each.checkVisibility()).map((each) => {
    const ratio = light(parts(getComputedStyle(each).color)) / light(behind(each));
    return each.textContent ? Math.max(ratio, 1 / ratio) : 21;
  });
}"""


def test_a_rollout_with_its_differing_rows_is_readable_in_any_window(serve, visit, tmp_path):
    for version, factor in [(1, 2), (2, 3)]:
        put(tmp_path / f"m/{version}/model.onnx", factor)
    rule = "default_version = 1\npromote = { min_agreement = 0.99, rows = 100 }"
    (config := tmp_path / "rowcall.toml").write_text(f'[models.m]\nsource = "m"\n{rule}')
    capture = Capture(tmp_path / "capture", share=1, max_bytes=1 << 20)
    server = with_catalog(serve, [], config, server={"capture": capture})
    client = server.connect()

    def is_compared():
        client.ask(post(row(7)))
        return client.ask(get("/models/m/rollout")).json["versions"][1]["shadow"]["rows"]

    until(is_compared)
    page = visit(server, form=True)
    expect(page.locator(".versions .pill")).to_have_text(["default", "shadow"])
    expect(figure(page, "Rows that differ")).to_have_text("1 of 1")
    expect(page.locator(".shadow td dd")).to_have_text(["7, 7", "14, 14", "21, 21"])
    send(page)
    expect(page.get_by_role("status")).to_contain_text("by version 1")
    for scheme, width in [("light", 340), ("dark", 1200)]:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert min(page.evaluate(CONTRASTS)) >= 4.5  # WCAG's level AA
        assert page.evaluate("document.documentElement.scrollWidth") <= width
