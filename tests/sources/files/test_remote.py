import functools
import gzip
import io
import json
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import rowdeal
from file_readers import check_contract, opened, table_of, values, write
from rowdeal import DataError
from rowdeal.sources.files import clients, parquet, remote
from s3_server import KEY, SECRET, S3Server

pytestmark = pytest.mark.slow
TABLE = pa.table({"n": range(100), "s": [f"s{n}" for n in range(100)]})


@pytest.fixture(scope="module")
def server():
    with S3Server() as running:
        yield running


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0.001,) * 8)
    server.reset()
    return server


def stored(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def everything_said(error):
    """The messages of an error and of all that it is chained to."""
    chained = error.__cause__ or error.__context__
    return repr(error) + str(error) + (everything_said(chained) if chained else "")


def test_every_format_reads_from_s3_as_from_disk(s3, tmp_path):
    for k in (1, 2):
        write(tmp_path / "hive" / f"k={k}" / "a b.parquet", TABLE, row_group_size=30)
    (tmp_path / "hive" / "_SUCCESS").touch()
    for name, new in [("t.arrow", pa.ipc.new_file), ("t.arrows", pa.ipc.new_stream)]:
        with new(tmp_path / name, TABLE.schema) as writer:
            writer.write_table(TABLE, 30)
    np.save(tmp_path / "t.npy", np.arange(200).reshape(100, 2))
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a;b\n" + b"1;x\n" * 9))
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, TABLE.to_pylist())))
    url = s3.upload(tmp_path, "formats")
    for name in ["hive/", "h*/**/*.parquet", *(path.name for path in tmp_path.glob("t.*"))]:
        reader = opened(f"{url}/{name}", storage_options=s3.options)
        assert reader.remote
        check_contract(reader, table_of(opened(tmp_path / name)))
    reader = opened(f"{url}/t.npy", storage_options=s3.options)
    assert reader.take(np.array([99, 0]), ["data"])["data"].to_pylist() == [[198, 199], [0, 1]]
    reader = opened(f"{url}/hive", storage_options=s3.options)
    assert reader.may_match((pc.field("k") == 2) & (pc.field("n") < 9)).nonzero()[0] == [4]


def test_loaders_deal_the_rows_of_objects_in_every_order_and_budget(s3, tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table({"id": np.arange(300_000), **{name: rng.random(300_000) for name in "abc"}})
    for part in range(3):
        write(
            tmp_path / f"{part}.parquet", table.slice(part * 100_000, 100_000), row_group_size=9999
        )
    source = rowdeal.open(s3.upload(tmp_path, "dealt"), storage_options=s3.options)
    fetchers = set()
    for options in [{"shuffle": rowdeal.Window(20_000)}, {"memory": "8MiB"}, {}]:
        with rowdeal.Loader(source, 5000, rank=1, world_size=2, **options) as loader:
            for step, batch in enumerate(list(loader)):
                assert pa.table(batch).equals(table.take(loader.row_indices(0, step)))
            assert step == 29
            fetchers.add(loader.stats()["fetcher"])
    assert fetchers == {"stream", "spill", "resident"}


@pytest.mark.parametrize("settled", [3600, -3600])
def test_objects_are_rows_whether_dates_or_versions_pin_them(s3, monkeypatch, settled):
    monkeypatch.setattr(clients, "_SETTLED_SECONDS", settled)
    s3.put("photos/cat/1.jpg", b"one")
    s3.put("photos/dog/2.jpg", b"")
    reader = opened(f"s3://{s3.bucket}/photos", format="files", storage_options=s3.options)
    found = reader.take(np.array([1, 0]), ["folder", "bytes"])
    assert found.to_pydict() == {"folder": ["dog", "cat"], "bytes": [b"", b"one"]}
    s3.put("photos/cat/1.jpg", b"other")
    with pytest.raises(DataError, match="changed or deleted"):
        table_of(reader)


def test_delta_and_lance_take_the_same_options(s3, tmp_path):
    pytest.importorskip("deltalake").write_deltalake(tmp_path / "delta", TABLE, partition_by="s")
    pytest.importorskip("deltalake").DeltaTable(tmp_path / "delta").delete("n > 1")
    pytest.importorskip("lance").write_dataset(TABLE[:2], tmp_path / "lance")
    url = s3.upload(tmp_path, "tables")
    for name in ("delta", "lance"):
        assert values(f"{url}/{name}", storage_options=s3.options) == TABLE[:2].to_pydict()
    for name in ("", "/delta/s=s5", "/delta/*/*.parquet"):
        with pytest.raises(DataError, match="managed by Delta"):
            opened(url + name, storage_options=s3.options)


def test_a_row_group_costs_few_requests_and_only_its_wanted_bytes(s3, monkeypatch):
    rng = np.random.default_rng(0)
    table = pa.table({name: rng.random(500_000) for name in "abc"})
    url = s3.put("wide.parquet", stored(table, use_dictionary=False))
    reader = opened(url, storage_options=s3.options)
    s3.reset()
    assert table_of(reader, ["a", "b"]).equals(table.select(["a", "b"]))
    assert [method for method, _ in s3.requests] == ["GET", "HEAD"]
    assert s3.bytes_sent < 8_100_000
    s3.reset()
    assert next(reader.read(0, ["a", "c"], 0, 4, 4))["c"].equals(table["c"].chunk(0)[:4])
    assert len(s3.requests) == 3
    assert s3.bytes_sent < 2_500_000
    # A row group beyond the limits streams through, each byte once.
    monkeypatch.setattr(parquet, "_PREFETCH_BYTES", 1 << 20)
    monkeypatch.setattr(remote, "_HELD_BYTES", 4 << 20)
    s3.reset()
    assert table_of(reader, batch_rows=50_000).equals(table)
    assert s3.bytes_sent < 12_100_000


def test_503s_and_cut_connections_are_retried_and_then_an_error(s3):
    url = s3.put("flaky/t.parquet", stored(TABLE, row_group_size=30)).rpartition("/")[0]
    s3.fail_next, s3.cut_next = 4, 2
    reader = opened(url, storage_options=s3.options)
    s3.fail_next, s3.cut_next = 3, 3
    assert table_of(reader).equals(TABLE)
    assert s3.fail_next == s3.cut_next == 0
    s3.fail_next = 1000
    with pytest.raises(DataError, match=r"cannot read s3://.*t\.parquet.*network"):
        table_of(reader)


@pytest.mark.parametrize("change", ["same size", "shorter", "deleted"])
def test_a_replaced_object_is_an_error_and_has_another_identity(s3, change):
    url = s3.put("replaced.parquet", first := stored(pa.table({"n": [1, 2]})))
    reader = opened(url, storage_options=s3.options)
    if change == "same size":
        s3.put("replaced.parquet", second := stored(pa.table({"n": [3, 4]})))
        assert len(first) == len(second)
        assert opened(url, storage_options=s3.options).identity() != reader.identity()
    elif change == "shorter":
        s3.put("replaced.parquet", b"x")
    else:
        s3.delete("replaced.parquet")
    with pytest.raises(DataError, match=r"replaced\.parquet was changed or deleted"):
        table_of(reader)


def test_wrong_credentials_and_dead_endpoints_fail_at_once_and_show_no_secret(s3):
    url = s3.put("secret/t.parquet", stored(TABLE))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = {"endpoint": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        for path, options, message in [
            (url, {"key": "AKIAWRONG"}, "Check your credentials"),
            (f"s3://{s3.bucket}", {"key": "AKIAWRONG"}, "Check your credentials"),
            (url, dead, "Check the endpoint"),
            (url + "x", {}, "does not exist"),
            ("s3://no-such-bucket/x", {}, "does not exist"),
        ]:
            s3.reset()
            with pytest.raises(DataError, match=message) as error:
                opened(path, storage_options=s3.options | options)
            assert len(s3.requests) <= 3
            assert not any(s in everything_said(error.value) for s in (SECRET, KEY, "AKIAWRONG"))


def test_credentials_in_a_url_work_and_are_never_shown(s3):
    url = s3.put("in-url/t.parquet", stored(TABLE))
    full = url.replace("//", f"//{KEY}:{quote(SECRET, safe='')}@") + f"?endpoint={s3.endpoint}"
    reader = opened(full)
    assert table_of(reader).equals(TABLE)
    assert reader.name(0) == url
    assert reader.identity() == opened(url, storage_options=s3.options).identity()


def test_http_reads_ranges_retries_and_hides_signatures(s3):
    s3.put("web/t.parquet", stored(TABLE, row_group_size=30))
    url = f"{s3.endpoint}/{s3.bucket}/web/t.parquet"
    s3.fail_next = 3
    reader = opened(url + "?X-Amz-Signature=s3cret")
    s3.fail_next, s3.cut_next = 2, 2
    check_contract(reader, TABLE)
    assert reader.name(0) == url
    s3.delete("web/t.parquet")
    for failing in (lambda: table_of(reader), lambda: opened(url + "?X-Amz-Signature=s3cret")):
        with pytest.raises(DataError, match=r"deleted|does not exist") as error:
            failing()
        assert "s3cret" not in everything_said(error.value)


def test_a_web_server_without_ranges_works(tmp_path):
    write(tmp_path / "t.parquet", TABLE, row_group_size=60)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
        try:
            assert values(f"http://127.0.0.1:{web.server_port}/t.parquet") == TABLE.to_pydict()
        finally:
            web.shutdown()


def test_other_schemes_go_through_fsspec():
    system = pytest.importorskip("fsspec").filesystem("memory")
    for k in (1, 2):
        system.pipe(f"/rowdeal/k={k}/t.parquet", stored(TABLE[:1]))
    assert values("memory://rowdeal") == {"n": [0, 0], "s": ["s0", "s0"], "k": [1, 2]}
    assert values("memory://rowdeal/*2/*")["k"] == [2]
