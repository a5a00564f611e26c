"""The status page, in a real browser."""

import shutil
import signal
import threading

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import rowcall
from rowcall import Signature, TensorSpec
from rowcall.server.capture.capture import Capture
from rowcall.tensors.column import Column
from tests.doubles import WAIT, Scaler
from tests.engine.test_methods import both
from tests.programs import need
from tests.server.repositories import factor_of, put, with_catalog
from tests.serving import command, post, row, until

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

    def open_page(server, place="", *, form=False):
        page.goto(f"http://127.0.0.1:{server.port}/ui{place}")
        if form:
            page.get_by_text("Try a request").click()
            expect(page.locator(".fields label").first).to_be_visible()
        return page

    yield open_page
    assert (faults, page.title()[-7:]) == ([], "rowcall")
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
            expect(page.locator(".state .good")).to_have_text("ready")
            expect(figure(page, "Answered")).to_have_text("1")
            server.send_signal(number)
            try:
                expect(page.get_by_role("alert")).to_contain_text(words)
                expect(page.locator(".good:visible")).to_have_count(0)
                assert set(page.locator(".figures dd").all_inner_texts()) == {"–"}  # noqa: RUF001
            finally:
                server.send_signal(signal.SIGCONT)


def test_the_figures_tell_callers_errors_from_failures(serve, visit):
    server = serve(Scaler())
    stats, client = server.repository.defaults["m"].stats, server.connect()
    stats.answered(97, 0.011), stats.answered(3, 25.01)
    assert {client.ask(post(body)).status for body in [row(-1)] * 26 + [b"{"] * 3} == {400, 500}
    page = visit(server)  # all this came before the page was opened
    figures = {"Answered": "100", "Failed": "26", "Callers\\' errors": "3", "p50": "11 ms", "p99": "25 s"}
    for name, text in figures.items():
        expect(figure(page, name)).to_have_text(text)
    expect(page.locator(".state")).to_have_text("failing")
    expect(page).to_have_title("1 failing · rowcall")
    expect(page.locator(".errors")).to_contain_text("doubles.py")
    assert page.locator("path.failed").bounding_box()["height"] > 5


def test_trouble_comes_first_and_the_keyboard_reaches_it(serve, visit, tmp_path):
    put(tmp_path / "m00.onnx", 2)
    for number in range(1, 120):
        shutil.copy(tmp_path / "m00.onnx", tmp_path / f"m{number:02}.onnx")
    (tmp_path / "z <b>&#.onnx").write_text("no model")
    server = serve([tmp_path], max_loaded=2)
    assert [factor_of(server.connect(), name) for name in ("m00", *["z%20%3Cb%3E%26%23"] * 3)] == [
        2,
        503,
        503,
        503,
    ]
    page, names = visit(server), "#models a"
    expect(page.locator("#summary .pill")).to_have_text(["1 failing", "120 fine"])
    expect(page.locator(names).first).to_have_text("z <b>&#")
    expect(page.locator("#models tbody tr").first).to_be_in_viewport()
    assert_readable(page)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(names)).to_have_count(121)
    page.keyboard.type("/UNAVAILABLE")
    expect(page.locator(names)).to_have_count(1)
    page.keyboard.press("Enter")
    expect(page.locator("h2")).to_be_focused()
    page.reload()
    expect(page.locator("h2")).to_have_text("z <b>&#")
    expect(page.locator(".troubles")).to_contain_text("Version 1 is unavailable")
    expect(figure(page, "Failed")).to_have_text("3")
    page.go_back()
    expect(page.locator(names)).to_be_focused()
    expect(page.get_by_label("Filter")).to_have_value("UNAVAILABLE")
    expect(visit(server, "#model=m77").locator(".state")).to_have_text("not loaded")
    assert server.repository.defaults["m77"].description is None  # to look at it is not to load it
    expect(send(visit(server, "#model=m77", form=True)).locator("dd")).to_have_text("0, 0")
    expect(visit(server, "#model=nothing").get_by_role("alert")).to_contain_text("no model 'nothing'")


def test_a_document_gets_a_large_box_and_numbers_keep_their_digits(serve, visit):
    def run(text):
        return {"price": np.array([452317.5]), "share": np.float32([0.1])}

    model = model_of(
        run, [("text", str, (None,))], [("price", float, (None,)), ("share", "float32", (None,))]
    )
    spec = model.signature.inputs[0].with_column(Column(categories=("",), takes_missing=True))
    model.signature = Signature([spec], model.signature.outputs)
    page = visit(serve(model), form=True)
    assert page.locator("textarea").bounding_box()["height"] > 100
    page.locator("textarea").press("Control+Enter")
    expect(page.locator(".answer dd")).to_have_text(["452317.5", "0.1"])


def test_the_form_of_a_table_model(serve, visit, churn):
    page = visit(serve(churn.model), form=True)
    page.get_by_label("tenure").fill("")  # it is missing in this row
    page.get_by_label("plan").fill(churn.records[1]["plan"])
    expect(send(page).locator("dd").first).to_have_text(churn.labels[1])
    best = float(page.locator(".scores .n").first.inner_text())
    assert best == pytest.approx(churn.scores[1].max(), abs=1e-4)
    page.get_by_label("tenure").fill("2")
    page.get_by_role("button", name="Explain").click()
    row = churn.frame[1:2].assign(tenure=2.0)
    expect(page.locator(".answer h4")).to_have_text(f"Contributions to {churn.model.predict(row)[0]} (score)")
    expect(page.locator(".answer > .scores > span").first).to_have_text("tenure")
    expect(page.locator(".answer > .note")).to_contain_text(
        f"to {churn.model.decision_function(row).max():.4g}"
    )
    bars = [each.bounding_box()["width"] for each in page.locator(".sides .bar > div").all()]
    assert bars[0] == 0 and bars[1] > max(bars[2:]) > 0
    page.get_by_label("tenure").fill("1,5")
    expect(send(page)).to_have_text("tenure: expected a number, such as 1.5")


def test_a_large_input_has_a_sample_that_works(serve, visit):
    def run(x, id):
        return {"size": np.full(len(x), x[0].size), "same": id}

    inputs = [("x", "float32", (None, 3, 224, 224)), ("id", "int64", (None,))]
    page = visit(serve(model_of(run, inputs, [(n, "int64", (None,)) for n in ("size", "same")])), form=True)
    page.get_by_label("id int64").fill(str(2**62 + 1))
    expect(send(page).locator("dd")).to_have_text([str(3 * 224 * 224), str(2**62 + 1)])
    for label, text in (("id int64", "true"), ("x float32", "[0.5, false]")):
        page.get_by_label(label).fill(text)
        expect(send(page)).to_have_text(f"{label.split()[0]}: expected a number, got a boolean")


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
    expect(figure(page, "Callers\\' errors")).to_have_text("1")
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
    expect(page.locator(".versions a")).to_have_text(["1", "2", "10"])
    expect(page.locator(".versions .pill")).to_have_text(["standby", "standby", "default"])
    page.get_by_label("x float32").fill("[1, 2]")
    expect(send(page).locator("dd")).to_have_text("10, 20")
    page.get_by_role("link", name="2", exact=True).click()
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


def assert_readable(page):
    for scheme, width in [("light", 340), ("dark", 1200)]:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert min(page.evaluate(CONTRASTS)) >= 4.5  # WCAG's level AA
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_differing_rows_show_where_they_differ_and_stay_put(serve, visit, tmp_path):
    for version, factor in [(1, 2), (2, 3)]:
        put(tmp_path / f"m/{version}/model.onnx", factor)
    rule = "default_version = 1\npromote = { min_agreement = 0.99, rows = 100 }"
    (config := tmp_path / "rowcall.toml").write_text(f'[models.m]\nsource = "m"\n{rule}')
    capture = Capture(tmp_path / "capture", share=1, max_bytes=1 << 20)
    server = with_catalog(serve, [], config, server={"capture": capture})
    client = server.connect()
    client.ask(post(b'{"x": [0, 7]}', path="/models/m/predict"))
    page = visit(server, form=True)
    expect(page.locator(".versions .pill")).to_have_text(["default", "shadow"])
    expect(page.locator(".differences td")).to_have_text(["y[1]", "14", "21"])
    page.get_by_label("x float32").fill("[1, 0]")
    send(page)
    expect(page.get_by_role("status")).to_contain_text("by version 1")
    expect(figure(page, "Rows that differ")).to_have_text("2 of 2")
    expect(page.locator(".differences")).to_have_count(1)
    assert_readable(page)
    page.get_by_role("button", name="1 newer").click()
    expect(page.locator(".differences td")).to_have_text(["y[0]", "2", "3", "y[1]", "14", "21"])
