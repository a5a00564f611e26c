import numpy as np
import pytest

from rowcall.metrics import Options
from tests.metrics.harness import evaluate
from tests.metrics.test_comparison import compare
from tests.server.test_page import browser  # noqa: F401


def test_on_a_phone_only_tables_scroll_and_their_row_labels_stay(browser):  # noqa: F811
    random = np.random.default_rng(0)
    names = [f"a_long_name_with_no_spaces_{number}" * 2 for number in range(12)]
    labels = random.choice(names, 300)
    report = evaluate(random.normal(size=(300, 12)), labels, model_classes=names, groups=labels, page=True)
    page = browser.new_page(viewport={"width": 360, "height": 700})
    page.set_content(report.html(names[0]))
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for table in page.locator("body > .scroll").all():
        label = table.locator("[scope=row]").first
        before = label.bounding_box()
        assert table.evaluate("table => (table.scrollLeft = 9999, table.scrollLeft)") > 100
        assert label.bounding_box() == before
        assert before["width"] < 180
    assert page.locator("body > .scroll").count() == 3


@pytest.mark.parametrize(("media", "width"), [("screen", 1900), ("print", 718)])
def test_a_wide_screen_and_paper_show_every_column(browser, media, width):  # noqa: F811
    random = np.random.default_rng(0)
    names = [f"product_category_{number}" for number in range(30)]
    labels, scores = random.choice(names, 900), random.normal(size=(2, 900, 30))
    metrics = ["accuracy", "top2", "top5", "f1", "precision", "recall", "mcc", "brier", "log_loss", "roc_auc"]
    page = browser.new_page(viewport={"width": width, "height": 700})
    page.emulate_media(media=media, color_scheme="dark")
    for report in (
        evaluate(scores[0], labels, metrics, model_classes=names, groups=labels, page=True, batch=900),
        compare(*scores, labels, (names, names), Options(metrics=metrics[:6]), roles={"groups": labels}),
    ):
        page.set_content(report.html())
        right = (
            "Math.max(...[...document.querySelectorAll('td, th')].map(c => c.getBoundingClientRect().right))"
        )
        assert width / 2 < page.evaluate(right) <= width
        assert (page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
            media == "print"
        )
        # On a screen a long table scrolls under its header, and on paper it is whole.
        table = page.locator(".scroll", has_text="group").first
        before = table.locator("thead").bounding_box()
        assert (table.evaluate("table => (table.scrollTop = 9999, table.scrollTop)") > 100) == (
            media == "screen"
        )
        assert table.locator("thead").bounding_box() == before


def test_every_plot_is_large_enough_to_read(browser):  # noqa: F811
    page = browser.new_page()
    page.set_content(evaluate(np.array([0.2, 0.7]), np.array([0, 1]), page=True).html())
    assert [plot.bounding_box()["height"] > 300 for plot in page.locator("svg").all()] == [True] * 3


def test_on_a_phone_no_value_is_broken(browser):  # noqa: F811
    report = evaluate(np.array([0.012622, 2.5]), np.array([0.0, 2.5]), metrics=["mape", "mae"])
    page = browser.new_page(viewport={"width": 350, "height": 700})
    page.set_content(report.html("title"))
    lines = "dd => { const r = new Range(); r.selectNode(dd.firstChild); return r.getClientRects().length }"
    assert [value.evaluate(lines) for value in page.locator(".values dd").all()] == [1, 1]
