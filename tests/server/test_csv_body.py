"""A CSV request loses no row, and its columns are not taken in a doubtful order."""

import pytest

import rowcall
from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.server.apis.csv_body import CsvCodec
from tests.serving import info_of, post


def records(body, shape=(None, 3)):
    signature = Signature([TensorSpec("x", float, shape)], [TensorSpec("y", float, [None])])
    return [record["x"] for record in CsvCodec().read(body, info_of(signature))[1]]


@pytest.mark.parametrize("first", [b"10,30,40", b"0,1,2", b"1.5,,NA", b"\xef\xbb\xbf7,8,9"])
def test_a_first_row_of_data_is_not_taken_for_the_header(first):
    with pytest.raises(InvalidInput, match="add a header"):
        records(first + b"\n4,5,6\n")


def test_a_row_without_values_keeps_its_place():
    assert records(b"a,b,c\n1,2,3\n\n,,\n\n") == [[1, 2, 3], [None] * 3]
    assert records(b"x\r\n1\r\n\r\n3\r\n", (None,)) == [1, None, 3]


def test_numbered_columns_out_of_order_are_refused():
    assert records(b"f1,f2,f10\n1,2,3") == [[1, 2, 3]]
    with pytest.raises(InvalidInput, match="'f10' comes before 'f2'"):
        records(b"f1,f10,f2\n1,3,2")


def test_a_data_frames_index_is_no_feature():
    assert records(b",a,b,c\n0,1,2,3") == [[1, 2, 3]]
    assert records(b",a,b\n0,1,2") == [[1, 2]]  # which the signature's check refuses


def test_the_rules_are_those_of_a_file(serve, churn, tmp_path):
    (path := tmp_path / "rows.csv").write_text('tenure, plan\n n/a, pro\n"1,234.5",free\n-1.5,NULL\n')
    expected = rowcall.predict(churn.model, path)["probabilities"].to_pylist()
    client = serve(churn.model).connect()
    reply = client.ask(post(path.read_bytes(), "Content-Type: text/csv", path="/invocations")).json
    assert [each["probabilities"] for each in reply["predictions"]] == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"a,b,c\n1,2,3\nTotal,2,3\n", "record 1: the last row starts with 'Total'"),
        (b"a,b,c\n1,2,3\n1,2\n4,5,6\n", "record 1: expected 3 fields, got 2"),
        (b'a,b,c\n1,"2,3\n4,5,6\n', "does not end with one$"),
        (b"a,a,c\n1,2,3\n", "each column once"),
        (b"a,b,c\n1,2,\xff\n", "UTF-8"),
        (b"", "empty body"),
        (b"a,b,c1,2,34,5,6", "--data-binary"),  # as from `curl -d @rows.csv`
    ],
)
def test_a_bad_body_is_refused(body, message):
    with pytest.raises(InvalidInput, match=message):
        records(body)
