import bz2
import csv
import gzip
import io
import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdeal
from file_readers import check_contract, opened, values
from rowdeal import DataError
from rowdeal.sources.files import csv as csv_files
from rowdeal.sources.files import text

CLEAN = {"id": [1, 2], "name": ["a", "b c"], "x": [0.5, None]}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        "id,name,x\n1,a,0.5\n2,b c,",
        "\ufeffid;name;x\r\n1;a;0,5\r\n2;b c;\r\n",
        "id\tname\tx\r1\ta\t.5\r2\tb c\tNA\r",
        '"id"|"name"|"x"\n"1"|"a"|"5e-1"\n"2"|"b c"|""\n',
        "My report\n\nid,name,x\n1,a,0.5\n2,b c,\n",
        "My report,,\n,,\nid,name,x\n1,a,0.5\n,,\n2,b c,\n,,\n",
        "Sales, January, north\n\nid,name,x\n1,a,0.5\n2,b c,\n",
        "Sales, January\nid,name,x\n1,a,0.5\n2,b c,\n",
        "# made by us, v2, today\nid,name,x\n1,a,0.5\n2,b c,\n",
        "Report\nid|name|x\n1|a|0.5\n2|b c|\n",
        "id,name,x\n\n1,a,0.5\n\n2,b c,\n",
        "sep=;\nid;name;x\n1;a;0.5\n2;b c;\n",
        "\nid, name ,x,\n 1,a,0.5,\n\n  \n2,b c,,\n\n",
        gzip.compress(b"id,name,x\n1,a,0.5\n2,b c,\n"),
        bz2.compress(b"id,name,x\n1,a,0.5\n2,b c,\n", 1),
    ],
    ids=range(15),
)
def test_csv_saved_in_everyday_ways_reads_like_a_clean_one(saved, content):
    assert values(saved(content, "t[1].csv")) == CLEAN


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "1"], ["007", "1"]),
        (["+4915112345678", "1"], ["+4915112345678", "1"]),
        ([str(2**53 + 1), "NA", "+1"], [2**53 + 1, None, 1]),
        ([str(2**64 - 1), "1"], [2**64 - 1, 1]),
        ([str(2**64), "1"], [str(2**64), "1"]),
        ([str(2**53 + 1), "0.5"], [str(2**53 + 1), "0.5"]),
        (["1,234.5", "-inf"], [1234.5, float("-inf")]),
        (["1,234,567", "12"], [1234567, 12]),
        (["1.234,5", "2"], [1234.5, 2.0]),
        (["TRUE", "false"], [True, False]),
        (["NA", "#ff0000", "'tis"], ["NA", "#ff0000", "'tis"]),
        (["2024-01-02", "2024/1/3"], [date(2024, 1, 2), date(2024, 1, 3)]),
        (["1/2/2024", "13/2/2024"], [date(2024, 2, 1), date(2024, 2, 13)]),
        (["1/2/2024", "1/13/2024"], [date(2024, 1, 2), date(2024, 1, 13)]),
        (["01.02.2024 3:04"], [datetime(2024, 2, 1, 3, 4)]),
        (["2-Jan-2024", "3 March 2024"], [date(2024, 1, 2), date(2024, 3, 3)]),
        (["Sept 2, 2024"], [date(2024, 9, 2)]),
        (["2024-01-02T03:04:05.5+01:00"], [datetime(2024, 1, 2, 2, 4, 5, 500000, UTC)]),
        (["2024-02-30"], ["2024-02-30"]),
    ],
    ids=str,
)
def test_cells_get_a_type_only_if_it_loses_nothing(saved, cells, expected):
    found = values(saved("v;n\n" + "".join(f"{cell};1\n" for cell in cells)))["v"]
    assert found == expected
    assert list(map(type, found)) == list(map(type, expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("d,n\n01/02/2024,1\n03/04/2024,2\n", "'d' .* '01/02/2024' .* day or the month"),
        ("v;n\n1,234;1\n", "decimals or thousands"),
        ("v;w\n1.234;0,5\n", "'v' .* decimals or thousands"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has more cells"),
        ("a;b;c\n1;2;3\n4;5\n6;7;8\n", "line 3 has fewer cells"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2 has more cells"),
        ("a,b\nx,y,z\nu,v,w\n", "line 2 has more cells"),
        ("0,1\n5,0\n7,1\n", "'0, 1', may be data or the columns' numbers"),
        ('a,b\n1,"x"\n2,"y', "line 3 has a quote"),
        ("a,b\n1,é\n".encode("latin-1"), "line 2 is not UTF-8"),
        (gzip.compress(b"a,b\n" + b"1,2\n" * 1000)[:-12], "Truncated"),
    ],
    ids=range(11),
)
def test_csv_that_is_ambiguous_or_broken_names_the_cause(saved, content, message):
    with pytest.raises(DataError, match=message):
        opened(saved(content))


def test_headers_are_told_from_data(saved):
    assert values(saved("1,x\n2,y\n")) == {"column0": [1, 2], "column1": ["x", "y"]}
    assert values(saved(",0,1\n0,5,6\n")) == {"column0": [0], "0": [5], "1": [6]}
    assert values(saved("a,a,2020\n1,2,3\n")) == {"a": [1], "a_1": [2], "2020": [3]}
    assert values(saved('x\n1\n\n""\n2\n')) == {"x": [1, None, 2]}
    assert values(saved('a\tb\n"hi" there\t2\nx\t3\n'))["a"] == ['"hi" there', "x"]
    assert len(opened(saved("a;b\n"))) == 0
    assert len(opened(saved("a,b\n"))) == len(opened(saved("\n"))) == 0


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("0,1,label\n0.5,2,a\n1.5,3,b\n", "0 1 label", 2),
        ("0,1,2,3\n5,6,7,8\n", "0 1 2 3", 1),
        ("country,2020,2021\nNO,5,6\nSE,7,8\n", "country 2020 2021", 2),
        ("Ann,1990,1991\nBo,1985,1999\n", "column0 column1 column2", 2),
        ("a b\tham\nc d\tspam\ne\tham\n", "column0 column1", 3),
        ("word\ttag\nthe\tDT\nword\tNN\nis\tVB\n", "word tag", 3),
        ("?,3.5,1\n4.9,3.0,2\n", "column0 column1 column2", 2),
        ("genres\na|b\nc|d\n", "genres", 2),
        ("text\na b\nx; y\nplain\np|q\n", "text", 4),
        ('text\ty\n"It starts\t1\nplain\t0\nand ends."\t1\n', "text y", 3),
        ('text\ty\n"It starts\nand ends."\t1\n', "text y", 1),
    ],
    ids=range(11),
)
def test_no_row_is_taken_for_a_header_or_a_header_for_a_row(saved, content, names, rows):
    reader = opened(saved(content))
    assert (reader.schema.names, len(reader)) == (names.split(), rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.csv", "3.5,4\n", r"a\.csv has a header row and .*b\.csv has none"),
        ("b.txt", "x,y\n3.5,4\n", r"b\.txt has the header"),
    ],
)
def test_a_shard_that_would_be_misread_or_missed_is_named(saved, name, content, message):
    folder = saved("x,y\n1.5,2\n", "a.csv").parent
    saved("Notes, on the data", "about.txt")
    assert len(opened(folder)) == 1
    saved(content, name)
    with pytest.raises(DataError, match=message):
        opened(folder)


@settings(max_examples=25)
@given(st.lists(st.text("x,;|\t\"\n\\'#é ", max_size=6).map("x{}x".format), min_size=1, max_size=5))
def test_any_text_survives_csv(tmp_path_factory, cells):
    content, path = io.StringIO(), tmp_path_factory.mktemp("csv") / "t.csv"
    csv.writer(content, lineterminator="\n").writerows([("n", "s"), *enumerate(cells)])
    path.write_text(content.getvalue())
    assert values(path) == {"n": list(range(len(cells))), "s": cells}


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_types_come_from_all_files_and_large_text_waits_on_disk(saved, monkeypatch, suffix):
    for module in (text, csv_files):
        monkeypatch.setattr(module, "CHUNK_BYTES", 30_000)
    monkeypatch.setattr(text, "_MEMORY_BYTES", 1000)
    table = pa.table({"x": [*range(9999), 0.5], "s": [None] * 5000 + ["1"] * 4999 + ["01"]})
    for name, rows in [("a", table[:100].to_pylist()), ("b", table[100:].to_pylist())]:
        rows = [row | {"x": row["x"] if row["x"] % 1 else int(row["x"])} for row in rows]
        lines = ["x,s", *(f"{row['x']},{row['s'] or ''}" for row in rows)]
        path = saved(
            "\n".join(lines if suffix == "csv" else map(json.dumps, rows)), f"{name}.{suffix}"
        )
    before = pa.total_allocated_bytes()
    reader = opened(path.parent)
    assert pa.total_allocated_bytes() - before < 10_000
    assert len(reader.starts) > 3
    check_contract(reader, table)
    path.write_text("changed")
    with pytest.raises(DataError, match="changed or deleted"):
        list(reader.scan(["x"]))


def test_json_values_arrive_as_written(saved):
    rows = [
        {"i": 2**53 + 1, "u": 2**64 - 1, "d": "2024-01-02", "l": [None, None], "o": {"h": [2**63]}},
        {"i": None, "u": 1, "d": "2024-01-03", "l": [None, 1], "o": None},
    ]
    content = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))
    expected = {name: [row[name] for row in rows] for name in rows[0]}
    assert values(saved(content, "t.jsonl")) == expected
    assert values(saved(gzip.compress(content.encode()), "t.json.gz")) == expected
    assert values(saved('{"a": 1}\n{}\n{"b": 1e300}', "t.jsonl"))["b"] == [None, None, 1e300]


def test_a_csv_cell_may_hold_a_book(saved):
    book = "word, word\n" * 50_000
    assert values(saved(f'id,text\n1,"{book}"\n2,b\n')) == {"id": [1, 2], "text": [book, "b"]}


def test_json_may_hold_the_nan_and_infinity_that_python_writes(saved):
    found = values(saved('{"x": NaN}\n{"x": -Infinity}\n{"x": 1}\n{"x": null}', "t.jsonl"))
    assert repr(found["x"]) == "[nan, -inf, 1.0, None]"


def test_a_json_line_may_have_megabytes(saved):
    rows = [{"id": 2**53 + 1}, {"id": None, "text": "x" * (2 << 20)}]
    found = values(saved("\n".join(map(json.dumps, rows)), "t.jsonl"))
    assert found == {"id": [2**53 + 1, None], "text": [None, rows[1]["text"]]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2 is not a JSON object"),
        ('{"a": 1}\n{"a": 2', "line 2 is not a JSON object"),
        ('{"a": "é"}'.encode("latin-1"), "line 1 is not a JSON object in UTF-8"),
        ('[{"a": 1}]', "JSON array"),
        ('{"a": 1}\n{"a": "x"}', "/a.* changed from number to string"),
        ('{"a": 9007199254740993}\n{"a": 0.5}', "'a' .* holds 9007199254740993"),
        ('{"a": ' * 40 + "1" + "}" * 40, "nested more than"),
    ],
    ids=range(7),
)
def test_broken_json_names_the_cause(saved, content, message):
    with pytest.raises(DataError, match=message):
        opened(saved(content, "t.jsonl"))


def test_cells_that_repeat_keep_their_rows_and_a_rare_one_decides_the_type(tmp_path):
    cells = ["1", "NA", " 3", ""] * 2000 + ["0.5"]
    (tmp_path / "a.csv").write_text("x,y\n" + "".join(f"{cell},7\n" for cell in cells))
    table = rowdeal.open(tmp_path / "a.csv").to_arrow()
    assert table["x"].to_pylist() == [1, None, 3, None] * 2000 + [0.5]
