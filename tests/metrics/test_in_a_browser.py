import numpy as np

from tests.metrics.harness import evaluate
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


def test_on_a_phone_the_word_undefined_is_not_broken(browser):  # noqa: F811
    report = evaluate(np.array([0.5, 2.5]), np.array([0.0, 2.5]), metrics=["mape"])
    page = browser.new_page(viewport={"width": 375, "height": 700})
    page.set_content(report.html("title"))
    lines = "dd => { const r = new Range(); r.selectNode(dd.firstChild); return r.getClientRects().length }"
    assert page.locator(".values dd", has_text="undefined").evaluate(lines) == 1
