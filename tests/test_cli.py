import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowdeal
from rowdeal.cli import describe, main
from rowdeal.cli.plot import buffered
from rowdeal.fetch import cache, choose
from rowdeal.sources.files.tables import TableFiles

JOB = """
import pyarrow.compute as pc
import rowdeal

print("a script's own output")
COLUMNS = rowdeal.stack(["id", "x"], "float32")

def loader():
    recent = rowdeal.open("numbers").filter(pc.field("id") >= 1000)
    return rowdeal.Loader(recent.split(0.9, 0.1)[0], 32, columns=COLUMNS)

def packed():
    return rowdeal.open("all.parquet").packed("tokens", 4)

def broken():
    return {}["key"]

if __name__ == "__main__":
    raise SystemExit("training began")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "numbers").mkdir()
    for part in range(2):
        ids = np.arange(2000) + part * 2000
        table = pa.table({"id": ids, "x": ids / 2})
        pq.write_table(table, f"numbers/{part}.parquet", row_group_size=500)
    columns = {
        "count": [1, None, None],
        "tokens": [[1, 2], [3], [4, 5]],
        "pair": pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2)),
        "user": [{"name": "a"}, None, {"name": "b"}],
        "nested\x1b[2J": [[[1]], [], []],
    }
    pq.write_table(pa.table(columns), "all.parquet")
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path


@pytest.fixture
def run(capsys):
    def command(line):
        assert main(line.split()) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return command


@pytest.fixture
def large(monkeypatch):
    """Any data counts as large enough for the cache."""
    monkeypatch.setattr(choose, "SMALL_BYTES", 0)


def test_inspect_shows_columns_their_nulls_and_what_they_become(run):
    report = run("inspect all.parquet --json")
    found = [
        (c["name"], c["nulls"], c["dtype"], c["shape"], c["ragged"]) for c in report["columns"]
    ]
    assert found == [
        ("count", 2, "int64", [], False),
        ("tokens", 0, "int64", [], True),
        ("pair", 0, "float32", [2], False),
        ("user.name", 1, "object", [], False),
        ("nested\x1b[2J", 0, None, None, False),
    ]
    printed = run("inspect all.parquet")
    assert "3 rows in 1 file, 1 partition" in printed and "\x1b" not in printed
    for part in ("float32 (batch, 2)", "Ragged of int64", "col('count', fill=0)", "lists in lists"):
        assert part in printed


def test_inspect_lists_and_reads_only_the_columns_asked_for(run, monkeypatch, folder):
    def listed(columns):
        report = run(f"inspect all.parquet --columns {columns} --json")
        return [(column["name"], column["nulls"]) for column in report["columns"]]

    read, seen = TableFiles.read, set()

    def watched(self, partition, columns, *rest):
        seen.update(columns)
        return read(self, partition, columns, *rest)

    monkeypatch.setattr(TableFiles, "read", watched)
    (folder / "specs.py").write_text("import rowdeal\nC = rowdeal.col('count', fill=0)")
    assert listed("specs.py:C") == [("count", 2)]
    assert listed("user.name,pair") == [("user.name", 1), ("pair", 0)]
    assert seen == {"count", "user", "pair"}


def test_inspect_names_the_fetcher_that_a_loader_then_gets(run, large):
    report = run("inspect numbers --json")
    assert [report[key] for key in ("rows", "files", "partitions")] == [4000, 2, 8]
    assert (report["fetcher"], report["cached"]) == ("resident", False)
    assert run("inspect numbers --no-shuffle --json")["fetcher"] == "stream"
    assert run("inspect numbers --memory 40kB --batch-size 8 --json")["fetcher"] == "spill"
    assert not cache.stores()
    built = run("prepare numbers --json")
    assert 0.7 < report["packed_bytes"] / built["bytes"] < 1.3
    assert run("inspect numbers --json")["cached"]
    assert run("inspect job.py:packed --json")["columns"][1]["name"] == "segment_ids"


def test_inspect_says_when_it_counted_only_the_first_rows(run, monkeypatch):
    monkeypatch.setattr(describe, "_SCANNED_BYTES", 1)
    assert "Nulls are those of the first 1 rows" in run("inspect all.parquet")
    assert run("inspect all.parquet --all-rows --json")["columns"][0]["nulls"] == 2


def test_inspect_describes_data_without_rows(run):
    pq.write_table(pa.table({"x": pa.array([], pa.int8())}), "empty.parquet")
    assert "int8 (batch,)" in run("inspect empty.parquet")


def test_bench_reports_speed_memory_and_the_bottleneck(run):
    report = run("bench numbers --seconds 0.1 --batch-size 2000 --json")
    assert report["rows_per_second"] == pytest.approx(2000 * report["batches_per_second"])
    assert report["first_batch_seconds"] > 0 and 10 << 20 < report["peak_memory"] < 64 << 30
    assert report["bottleneck"] in (*report["work"], "loop") and report["advice"].endswith(".")
    printed = run("bench job.py:packed --seconds 0.01")
    assert all(word in printed for word in ("First batch", "rows/s", "Peak memory", "Bottleneck"))


@pytest.mark.slow
def test_bench_draws_the_order_beside_a_buffer_shuffle(run, folder):
    run("bench numbers --seconds 0.01 --window 700 --buffer 300 --plot order.svg")
    drawn = (folder / "order.svg").read_text()
    assert "Window(rows=700" in drawn and "a buffer of 300 rows" in drawn


def test_the_plotted_buffer_shuffle_is_distributed_as_a_real_one():
    random, held, dealt = np.random.default_rng(1), list(range(500)), []
    for row in range(500, 20_500):
        dealt.append(held.pop(random.integers(len(held))))
        held += [row] * (row < 20_000)
    positions, levels = np.arange(20_000), np.linspace(0.05, 0.95, 10)
    real, drawn = np.array(dealt) - positions, buffered(positions, 20_000, 500) - positions
    assert np.abs(np.quantile(real, levels) - np.quantile(drawn, levels)).max() < 50


@pytest.mark.parametrize("named", ["numbers --columns job.py:COLUMNS", "job.py:loader"])
def test_prepare_builds_the_store_that_the_job_then_uses(run, large, named):
    assert "Built in" in (printed := run(f"prepare {named}")) and "rows of id, x" in printed
    assert "Already built" in run(f"prepare {named}")
    job = {"__name__": "job"}
    exec(JOB, job)
    loader = (
        job["loader"]()
        if "loader" in named
        else rowdeal.Loader("numbers", 7, columns=job["COLUMNS"])
    )
    with loader:
        loader.prepare()
        assert loader.stats()["seconds"]["decode"] == 0 and len(cache.stores()) == 1


def test_prepare_says_when_and_why_it_built_nothing(run, monkeypatch, capsys):
    assert "No store was built: data this small" in run("prepare numbers")
    monkeypatch.setattr(choose, "SMALL_BYTES", 0)
    assert "the stream fetcher needs none" in run("prepare numbers --window 100")
    monkeypatch.setenv("ROWDEAL_CACHE_LIMIT", "1kB")
    assert main(["prepare", "numbers"]) == 1
    assert "cannot keep the store" in capsys.readouterr().err


def test_the_cache_is_listed_and_cleared_but_for_stores_in_use(run, large, cache_folder):
    assert run("cache list").startswith("0 stores")
    (cache_folder / "mine.txt").write_text("not rowdeal's")
    assert "pass --columns" in run("prepare numbers")
    with rowdeal.Loader("numbers", 8, columns="x") as loader:
        loader.prepare()
        stores = run("cache list --json")["stores"]
        assert [(s["columns"], s["rows"], s["in_use"]) for s in stores] == [
            (["id", "x"], 4000, False),
            (["x"], 4000, True),
        ]
        assert "0.parquet" in run("cache list")
        assert run("cache clear --json") == {"removed": 1, "bytes": stores[0]["bytes"], "kept": 1}
    assert run("cache clear").startswith("Removed 1 store")
    assert not cache.stores() and (cache_folder / "mine.txt").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("cache", "required: ACTION"),
        ("shuffle", "invalid choice"),
        ("inspect missing.parquet", "missing.parquet"),
        ("inspect job.py --format parquet", "job.py"),
        ("inspect numbers --columns ID", "Did you mean 'id'"),
        ("inspect numbers --storage-option secret", "takes KEY=VALUE"),
        ("bench numbers --memory lots", "memory must be"),
        ("bench numbers --batch-size 0", "batch_size must be at least 1"),
        ("bench numbers --seconds nan", "--seconds must be above 0"),
        ("bench numbers --window 5 --no-shuffle", "not allowed with"),
        ("bench numbers --plot all.parquet", "--plot needs a .png"),
        ("bench all.parquet --columns count", "column 'count' has a null"),
        ("prepare job.py:absent", "job.py gives nothing as 'absent'"),
        ("prepare job.py:broken", "KeyError: 'key'"),
        ("prepare job.py:loader --columns id", "drop --columns"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_status(line, message, capsys):
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(line.split()))
    printed, complaint = capsys.readouterr()
    complaint = complaint.removeprefix("a script's own output\n")
    assert ended.value.code in (1, 2) and not printed
    assert complaint.startswith("rowdeal: ") and complaint.count("\n") == 1
    assert message in complaint and "secret" not in complaint


WITHOUT_EXTRAS = """
import runpy, sys

class Absent:
    def find_spec(self, name, *_):
        if name in "torch tensorflow jax pandas lance duckdb PIL ray matplotlib fsspec".split():
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Absent())
for line in sys.argv[1:]:
    sys.argv = ["rowdeal", *line.split()]
    try:
        runpy.run_module("rowdeal", run_name="__main__")
    except SystemExit as end:
        print("status", end.code)
"""


@pytest.mark.slow
def test_the_command_needs_no_extras_but_for_the_plot():
    lines = ["--version", "inspect all.parquet", "prepare numbers", "bench numbers --seconds 0.01"]
    lines += ["cache list", "bench numbers --plot order.png"]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, *lines], capture_output=True, text=True
    )
    assert [line[-1] for line in done.stdout.splitlines() if "status" in line] == [*"000001"]
    assert done.stderr.count("\n") == 1 and "rowdeal[plot]" in done.stderr
