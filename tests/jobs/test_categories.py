"""Categories travel as codes and a dictionary, and give the answers that plain strings do."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

import rowcall
from rowcall import InvalidInput, Signature, TensorSpec, Traits
from rowcall.data.dataset import DataSet
from rowcall.models.model import set_verdict
from rowcall.models.verdict import Verdict
from rowcall.tensors import Rows, join_rows
from rowcall.tensors.categorical import Categorical, labels_of
from rowcall.tensors.column import Column

PRICES = {"basic": 1.0, "NA": 2.0, "a long name " * 9: 3.0, None: 4.0}
CLASSES = np.array(["low", "high"], object)
COUNT = 3000
PLANS = [list(PRICES)[n * n % 7 % 4 if n % 5 else 3] for n in range(COUNT)]
SEATS = [n % 4 if n % 11 else None for n in range(COUNT)]
TABLE = pa.table(
    {
        "plan": PLANS,
        "seats": SEATS,
        "truth": ["high" if n % 3 else " low" for n in range(COUNT)],
        "shop": [("x", "y ", "y", None)[n % 4] for n in range(COUNT)],
    }
)
TOTALS = [PRICES[plan] + (0.5 if seats is None else seats) for plan, seats in zip(PLANS, SEATS, strict=True)]
LABELS = ["high" if total > 4 else "low" for total in TOTALS]


class Pricer(rowcall.Model):
    """With `coded`, it has the traits of a kernel. Without, it is a model that must be probed."""

    classes = CLASSES.tolist()

    def __init__(self, coded=True, prices=PRICES, takes_missing=True):
        known = tuple(name for name in prices if name is not None)
        plan = Column(by_name=True, is_category=True, categories=known, takes_missing=takes_missing)
        self.signature = Signature(
            [
                TensorSpec("plan", str, [None]).with_column(plan),
                TensorSpec("seats", float, [None]).with_column(Column(by_name=True, takes_missing=True)),
            ],
            [TensorSpec("label", str, [None]), TensorSpec("total", float, [None])],
        )
        self.prices, self.fingerprint, self.took, self.gave, self.sizes = prices, "pricer", set(), set(), []
        if coded:
            self.traits = Traits(takes_categorical=True, trusted_io=True, predictable_time=True)
            set_verdict(self, Verdict("independent", by_construction=True))

    def run(self, inputs):
        plans = inputs["plan"]
        total = np.array([self.prices[plan] for plan in plans]) + np.nan_to_num(inputs["seats"], nan=0.5)
        label = labels_of((total > 4).astype(int), CLASSES)
        self.took.add(type(plans))
        self.gave.add(type(label))
        self.sizes.append(len(total))
        return {"label": label, "total": total}


def written(write, name, **options):
    def source(folder, table=TABLE):
        write(table, folder / name, **options)
        return folder / name

    return source


def as_dictionaries(table):
    return pa.table(
        {
            n: c.dictionary_encode() if c.type == pa.string() else c
            for n, c in zip(table.column_names, table.columns, strict=True)
        }
    )


PARQUET = written(pq.write_table, "rows.parquet", row_group_size=700)
FRAMES = {
    "arrow": lambda: pa.concat_tables([TABLE[:1001], TABLE[1001:]]),
    "dictionaries": lambda: pa.concat_tables([as_dictionaries(TABLE[:1001]), as_dictionaries(TABLE[1001:])]),
    "pandas": TABLE.to_pandas,
    "pandas objects": lambda: TABLE.to_pandas().astype({"plan": object}),
    "pandas categories": lambda: TABLE.to_pandas().astype({"plan": "category"}),
    "polars": lambda: pl.from_arrow(TABLE),
    "polars categories": lambda: pl.from_arrow(TABLE).cast({"plan": pl.Categorical}),
}
SOURCES = {name: lambda folder, make=make: make() for name, make in FRAMES.items()} | {
    "parquet": PARQUET,
    "plain parquet": written(pq.write_table, "rows.parquet", use_dictionary=False),
    "delta-encoded parquet": written(
        pq.write_table, "rows.parquet", use_dictionary=False, column_encoding={"shop": "DELTA_BYTE_ARRAY"}
    ),
    "csv": written(csv.write_csv, "rows.csv"),
    "duckdb": lambda folder: duckdb.from_arrow(TABLE),
}


def values(result, name):
    return [None if pd.isna(value) else value for value in pa.table(result)[name].to_pylist()]


@pytest.mark.parametrize("coded", [True, False])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_answers(tmp_path, source, coded):
    model = Pricer(coded)
    result = rowcall.predict(model, SOURCES[source](tmp_path))
    assert (values(result, "total"), values(result, "label")) == (TOTALS, LABELS)
    assert (values(result, "plan"), values(result, "shop")) == (PLANS, TABLE["shop"].to_pylist())
    assert model.took == model.gave == {Categorical if coded else np.ndarray}


@pytest.mark.parametrize("frame", FRAMES)
def test_an_engine_takes_a_frames_categories_as_codes_and_gives_plain_labels(frame):
    with rowcall.Engine(model := Pricer()) as engine:
        outputs = engine.predict(FRAMES[frame]())
    assert (outputs["total"].tolist(), outputs["label"].tolist()) == (TOTALS, LABELS)
    assert (model.took, model.gave, type(outputs["label"])) == ({Categorical}, {np.ndarray}, np.ndarray)


def test_an_engine_refuses_a_frame_with_a_number_among_its_categories():
    frame = TABLE.to_pandas().astype({"plan": object})
    frame.loc[7, "plan"] = 1.5
    with rowcall.Engine(Pricer()) as engine, pytest.raises(InvalidInput, match=r"'plan': expected str.*1\.5"):
        engine.predict(frame)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "parquet/"])
def test_labels_are_written_as_strings(tmp_path, suffix):
    rowcall.predict(Pricer(), PARQUET(tmp_path), to=(out := f"{tmp_path}/out.{suffix}"))
    assert [
        label for batch in DataSet(out).batches() for label in batch.columns["label"].to_pylist()
    ] == LABELS


@pytest.mark.parametrize("coded", [True, False])
@pytest.mark.parametrize("option", ["cache", "processes"])
def test_the_cache_and_worker_processes_take_them(tmp_path, option, coded):
    options = {"cache": tmp_path / "cache"} if option == "cache" else {"processes": True}
    result = rowcall.predict(Pricer(coded), PARQUET(tmp_path), **options)
    assert (values(result, "total"), values(result, "label")) == (TOTALS, LABELS)


def test_a_row_has_one_key_in_the_cache_in_either_form(tmp_path):
    rowcall.predict(Pricer(), PARQUET(tmp_path), cache=tmp_path / "cache")
    with rowcall.Engine(model := Pricer(), cache=tmp_path / "cache") as engine:
        assert engine.predict({"plan": PLANS, "seats": SEATS})["label"].tolist() == LABELS
    assert not model.sizes


def test_bad_rows_fail_alone(tmp_path):
    table = pa.table({"plan": ["basic"] * 200 + [None, "gold", "basic"], "seats": [1] * 202 + [2**53 + 1]})
    path = PARQUET(
        tmp_path, pa.concat_tables([table, pa.table({"plan": ["NA"], "seats": pa.nulls(1, pa.int64())})])
    )
    result = rowcall.predict(Pricer(takes_missing=False), path, on_error="keep")
    assert values(result, "label") == ["low"] * 200 + [None] * 3 + ["low"]
    missing, unknown, huge = values(result, "error")[200:203]
    assert missing.endswith("row 201, column 'plan': expected a value, got none")
    assert unknown.endswith("row 202: the model raised KeyError: 'gold'")
    assert "row 203, column 'seats': expected float64, got the int" in huge


def test_an_empty_string_is_a_value_only_for_a_model_that_saw_it(tmp_path):
    path = PARQUET(tmp_path, pa.table({"plan": ["", None] * 200, "seats": [0] * 400}))
    assert values(rowcall.predict(Pricer(), path), "total") == [4, 4] * 200
    assert values(rowcall.predict(Pricer(prices=PRICES | {"": 9}), path), "total") == [9, 4] * 200


def test_a_csv_files_padding_and_words_for_missing_are_read(tmp_path):
    (path := tmp_path / "rows.csv").write_text('plan,seats\n basic,1\nNA,NA\nnull, 2\n"",0.5\n,1\n')
    assert values(rowcall.predict(Pricer(), path), "total") == [2, 2.5, 6, 4.5, 5]


@pytest.mark.parametrize("by", ["shop", "shop,truth"])
def test_evaluate_and_compare_read_labels_and_groups(tmp_path, by):
    def wrong(outputs, labels):
        assert type(outputs["label"]) is type(labels) is np.ndarray
        return outputs["label"] != labels

    path, options = PARQUET(tmp_path), {"label": "truth", "by": by, "output": "label"}
    report = rowcall.evaluate(
        Pricer(), path, metrics=["accuracy", wrong], report=tmp_path / "a.html", **options
    )
    frame = TABLE.to_pandas().assign(
        shop=lambda f: f.shop.str.strip().fillna("?"), truth=lambda f: f.truth.str.strip()
    )
    right = frame.assign(right=frame.truth == LABELS).groupby(by.split(","))["right"].mean()
    assert len(report.groups) == len(right)
    for name, group in report.groups.items():
        key = tuple(part or "?" for part in name) if isinstance(name, tuple) else name or "?"
        assert list(group.metrics.values()) == pytest.approx([right[key], 1 - right[key]])
    assert rowcall.compare(Pricer(), Pricer(False), path, **options).agreement == 1


def test_cheap_rows_reach_the_model_in_large_batches(tmp_path):
    class Cheap(Pricer):
        def run(self, inputs):
            self.sizes.append(count := len(inputs["seats"]))
            return {"label": labels_of(np.zeros(count, int), CLASSES), "total": np.zeros(count)}

    pq.write_table(pa.concat_tables([TABLE] * 100), path := tmp_path / "rows.parquet")
    assert len(rowcall.predict(model := Cheap(), path, keep="")) == sum(model.sizes) == 100 * COUNT
    assert max(model.sizes) > 16_384


def test_a_category_is_neither_costed_nor_sorted_by_its_length():
    tensors = {
        "plan": np.array(["a" * 160, "b", None], object),
        "text": np.array(["", "c" * 32, None], object),
    }
    categories, documents = Rows.measure(tensors, 3), Rows.measure(tensors, 3, ["text"])
    assert (categories.cost, categories.order) == (3, None)
    assert (documents.cost, documents.order.tolist(), documents.part(2, 3).cost) == (5, [0, 2, 1], 3)
    assert categories.size == documents.size == 48 + 161 + 32


def test_batches_with_other_dictionaries_are_joined():
    first = {"plan": Categorical(np.array([1, 0]), np.array(["a", "b", "unused"], object))}
    second = {"plan": Categorical(np.array([0, 1, 0]), np.array([None, "a"], object))}
    assert join_rows([first, second])["plan"].tolist() == ["b", "a", None, "a", None]
    assert join_rows([first, {"plan": np.array(["c"], object)}])["plan"].tolist() == ["b", "a", "c"]
