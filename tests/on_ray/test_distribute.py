"""This folder is not named ray, which would stand in for that package where it is absent."""

import copy
import gc
import multiprocessing
import os
import time
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import rowdeal
import rowdeal.arrow
from column_data import NUMBERS, random_array
from ray_cluster import held_by_node, leftovers, start_cluster
from rowdeal.ray import distribute
from rowdeal.sources import view_of

pytestmark = pytest.mark.slow
ray = pytest.importorskip("ray")

ROWS = 120_000
COLUMNS = {
    "straight": rowdeal.stack(["id", "small", "signed"]),
    "narrowed": rowdeal.stack(["small", "signed"], "int32"),
    "cast": rowdeal.stack(["small", "score"], "float32"),
    "filled": rowdeal.stack(["id", "late_nulls"], fill=-1),
    "score": "score",
    "again": "score",
    "tokens": "tokens",
    "padded": rowdeal.padded("tokens", 3),
    "kind": rowdeal.category("kind", ["b", "a"], unknown=2),
    "text": "text",
    "row": rowdeal.row_index(),
}


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(nodes=2, cpus=1) as started:
        yield started


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Files whose row groups differ in size, dictionaries, widths and nulls."""
    rng, ids = np.random.default_rng(0), np.arange(ROWS)
    offsets = np.append(0, np.cumsum(rng.integers(6, size=ROWS)))
    table = pa.table(
        {
            "id": ids,
            "small": rng.integers(200, size=ROWS).astype(np.uint8),
            "signed": rng.integers(-300, 300, ROWS).astype(np.int32),
            "score": rng.random(ROWS),
            "late_nulls": pa.array(ids, mask=(ids > 100_000) & (ids % 7 == 0)),
            "tokens": pa.ListArray.from_arrays(offsets, rng.integers(1000, size=offsets[-1])),
            "kind": pa.array(np.array(list("cabd"))[ids // 40_000 + ids % 2]),
            "text": pa.array(ids).cast(pa.string()),
        }
    )
    folder = tmp_path_factory.mktemp("rows")
    for index, start in enumerate(range(0, ROWS, 40_000)):
        part = table.slice(start, 40_000)
        part = part.set_column(6, "kind", part["kind"].dictionary_encode())
        pq.write_table(part, folder / f"{index}.parquet", row_group_size=1500 + 700 * index)
    return folder


@pytest.fixture
def submit():
    """Counts the actors' tasks that this process submits."""
    handle = ray.actor.ActorHandle
    real = handle._actor_method_call
    with mock.patch.object(handle, "_actor_method_call", autospec=True, side_effect=real) as spy:
        yield spy
        spy.reset_mock()


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = tuple(actual.values()), tuple(expected.values())
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
    elif isinstance(expected, pa.RecordBatch):
        assert actual.equals(expected, check_metadata=True)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(actual, expected, equal_nan=actual.dtype.kind == "f")
        assert actual.flags.writeable and actual.flags.c_contiguous


def assert_same_batches(spread, local, batch_size=3000, kind=rowdeal.Loader, epochs=1, **options):
    with kind(spread, batch_size, **options) as ours, kind(local, batch_size, **options) as theirs:
        for _ in range(epochs):
            assert_same(list(ours), list(theirs))
        assert ours.stats()["fetcher"] == "ray"
        theirs.load_state_dict(ours.state_dict())
        ours.load_state_dict(theirs.state_dict())


@pytest.fixture(scope="class")
def spread(cluster, path):
    """The source and the bytes on each node, in a list: pytest keeps what a fixture yields."""
    box = [distribute(path), held_by_node()]
    yield box
    box.clear()
    assert leftovers() == {}


class TestOneSource:
    @pytest.mark.parametrize("shuffle", [True, False, rowdeal.Window(5000)])
    def test_batches_and_states_are_those_of_one_machine(self, spread, path, shuffle):
        options = {"shuffle": shuffle, "rank": 1, "world_size": 3, "memory": "24MB"}
        assert_same_batches(spread[0], path, columns=COLUMNS, epochs=2, **options)
        assert_same_batches(spread[0], path, kind=rowdeal.arrow.Loader, **options)

    def test_a_state_from_one_machine_resumes_mid_window_on_another_world_size(self, spread, path):
        with rowdeal.Loader(path, 500, columns="id") as local:
            list(local.steps(77))
            state, rest = local.state_dict(), np.concatenate(list(local.steps(163)))
        shares = []
        for rank in range(2):
            with rowdeal.Loader(spread[0], 250, columns="id", rank=rank, world_size=2) as loader:
                assert loader.state_dict()["data"] == state["data"]
                loader.load_state_dict(state)
                shares.append(np.concatenate(list(loader)))
        assert_same(np.stack(shares, 1).ravel(), rest)

    def test_it_reads_like_any_source(self, spread, path):
        source, local, rows = spread[0], rowdeal.open(path), [ROWS - 1, 5, 5, 70_000, 5]
        assert (len(source), source.schema) == (ROWS, local.schema)
        assert source.take(rows).to_pylist() == local.take(rows).to_pylist()
        assert source.take([]).schema == local.schema
        assert source.to_arrow(["text", "id"]).equals(local.to_arrow(["text", "id"]))
        assert source.vocabulary("kind") == local.vocabulary("kind")
        assert (
            view_of(distribute(copy.deepcopy(source))).reader._exchange
            is view_of(source).reader._exchange
        )

    def test_views_of_it_are_fetched_from_the_same_rows(self, spread, path):
        def views(source):
            kept = source.filter(pc.field("small") < 100).filter(pc.field("signed") > 0)
            small, large = source.split(0.2, 0.8)
            mixed = rowdeal.mix([small.balanced("kind"), large], [1, 1], rows=20_000)
            return [kept, small.weighted("score"), mixed, rowdeal.mix([kept, small], [1, 3])]

        for ours, theirs in zip(views(spread[0]), views(rowdeal.open(path)), strict=True):
            assert_same_batches(ours, theirs, columns=COLUMNS)
        for length, shuffle in [(2, True), (64, rowdeal.Window(1000))]:
            packed = [
                s.packed("tokens", length, separator=7) for s in (spread[0], rowdeal.open(path))
            ]
            assert_same_batches(*packed, shuffle=shuffle, memory="20MB")

    def test_a_map_style_data_set_takes_any_rows_at_any_time(self, spread):
        torch = pytest.importorskip("torch")
        from rowdeal.torch import Dataset

        dataset = Dataset(spread[0], ("id", "text"))
        assert dataset[-1] == (ROWS - 1, str(ROWS - 1))
        batches = torch.utils.data.DataLoader(dataset, batch_sampler=[[9, 9, 80_000], [3]])
        assert [ids.tolist() for ids, _ in batches] == [[9, 9, 80_000], [3]]

    def test_a_bad_value_names_its_file_row_and_column(self, spread):
        with (
            rowdeal.Loader(spread[0], 1000, columns="late_nulls", shuffle=False) as loader,
            pytest.raises(rowdeal.DataError, match=r"2\.parquet, row 100002: column 'late_nulls'"),
        ):
            list(loader)
        with (
            rowdeal.Loader(spread[0], 1000, columns=rowdeal.col("signed", "uint32")) as loader,
            pytest.raises(rowdeal.DataError, match="column 'signed' holds -"),
        ):
            list(loader)

    def test_nodes_hold_their_share_and_an_epoch_moves_one_copy_in_few_calls(self, spread, submit):
        held = spread[1]
        assert len(held) == 2 and max(held) < 0.65 * sum(held)

        def epoch(batch_size, world_size, columns=None):
            """The calls into Ray for one epoch of all ranks, and the bytes that they gave."""
            before, moved = submit.call_count, 0
            for rank in range(world_size):
                options = {"rank": rank, "world_size": world_size, "columns": columns}
                with rowdeal.arrow.Loader(spread[0], batch_size, **options) as loader:
                    next(iter(loader))  # the window is the whole epoch, and a peek starts no other
                    moved += loader.stats()["ray_bytes"]
            return submit.call_count - before, moved

        # There are 59 partitions, and up to 1,200 steps.
        calls, moved = zip(*(epoch(size, 4) for size in (25, 2500)), strict=True)
        assert calls == (12, 12)  # for each rank, one to each node and one for the dictionary
        assert 0.75 * sum(held) < moved[0] < sum(held)  # the rows' offsets stay behind
        assert epoch(100, 1, ["small"])[1] < 1.1 * ROWS

    def test_windows_keep_to_the_memory_budget(self, spread):
        with rowdeal.Loader(spread[0], 200, columns=COLUMNS, memory="2MB") as loader:
            assert len(np.unique(np.concatenate([batch["row"] for batch in loader]))) == ROWS
            stats = loader.stats()
        windows = stats["ray_calls"] / 2
        assert stats["ray_bytes"] / windows < 0.3e6 and windows < len(loader) / 10

    def test_ranks_that_hold_every_cpu_are_fed_though_one_stalls_and_one_breaks(self, spread):
        @ray.remote(num_cpus=1)
        class Rank:
            def start(self, source, rank):
                options = {"rank": rank, "world_size": 3, "memory": "6MB"}
                self.batches = iter(rowdeal.Loader(source, 1000, columns="id", **options))
                return next(self.batches)

            def finish(self):
                return np.concatenate(list(self.batches))

        ranks = [Rank.remote() for _ in range(2)]
        firsts = ray.get([rank.start.remote(spread[0], index) for index, rank in enumerate(ranks)])
        assert ray.available_resources().get("CPU", 0) == 0
        with rowdeal.Loader(spread[0], 1000, columns="id", rank=2, world_size=3) as loader:
            mine = np.concatenate(list(loader))
        rest = ray.get(ranks[0].finish.remote())  # while rank 1 stands still
        ray.kill(ranks[0])
        everything = [*firsts, mine, rest, ray.get(ranks[1].finish.remote())]
        assert_same(np.sort(np.concatenate(everything)), np.arange(ROWS))

    def test_it_is_an_input_of_a_launched_script(self, spread):
        def train():
            loader = rowdeal.Loader(rowdeal.get_context().inputs["train"], 4096, columns="id")
            return np.concatenate(list(loader)), loader.stats()["fetcher"]

        found = rowdeal.run_script(train, n_workers=2, inputs={"train": spread[0]}, backend="ray")
        assert [fetcher for _, fetcher in found] == ["ray", "ray"]
        assert_same(np.sort(np.concatenate([ids for ids, _ in found])), np.arange(ROWS))

    def test_a_child_process_is_told_that_it_cannot_reach_the_cluster(self, spread):
        with pytest.raises(rowdeal.DataError, match="num_workers=0"):
            multiprocessing.get_context("spawn").Process(target=len, args=(spread[0],)).start()
        if not (pid := os.fork()):
            try:
                spread[0].take([0])
            except rowdeal.DataError as error:
                os._exit(0 if "num_workers=0" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0


@pytest.fixture
def nothing_is_left(cluster):
    yield
    assert leftovers() == {}


def test_a_reply_that_outlives_its_source_keeps_no_rows_in_the_store(nothing_is_left):
    holder, manifest = view_of(distribute(np.ones(400_000))).reader._exchange.nodes[0]
    reply = holder.serve.remote([manifest], np.zeros(100_000, np.int64), None)
    assert len(ray.get(reply).data) >= 800_000
    del holder, manifest
    gc.collect()
    del reply


def test_every_type_survives_and_numbers_convert_as_on_one_machine(nothing_is_left):
    rng, rows = np.random.default_rng(1), 3000
    numbers = {
        f"{kind}_{number}": random_array(kind, rows, rng, nulls=0)
        for kind in NUMBERS
        for number in range(3)
    }
    numbers["wrapping"] = pa.array(np.full(rows, 2**32 - 1, np.uint32))  # packs as if it were -1
    numbers["block"] = random_array(pa.list_(pa.int16(), 3), rows, rng, nulls=0)
    kinds = [
        pa.null(),
        pa.string_view(),
        pa.decimal128(20, 3),
        pa.timestamp("us", "UTC"),
        pa.fixed_shape_tensor(pa.int16(), [2, 3]),
        pa.dictionary(pa.uint16(), pa.int64(), ordered=True),
        pa.map_(pa.string(), pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        pa.struct({"a": pa.large_list(pa.bool_()), "b": pa.binary(3)}),
    ]
    others = {f"other{index}": random_array(kind, rows, rng) for index, kind in enumerate(kinds)}
    table = pa.table(numbers | others, metadata={"made": "here"})
    source = distribute(table)
    for name in table.column_names:
        assert source.to_arrow(name).to_pylist() == table.select([name]).to_pylist()
    assert_same_batches(source, table, 700, rowdeal.arrow.Loader, columns=[*numbers, "other5"])

    def outcome(data, spec):
        try:
            with rowdeal.Loader(data, rows, columns=spec, shuffle=False) as loader:
                return next(iter(loader))
        except rowdeal.DataError as error:
            return str(error)

    for name in numbers:
        for dtype in (None, *rng.choice(["i1", "i2", "i4", "u2", "u4", "u8", "f4"], 2), "i8"):
            spec = rowdeal.stack([name, name], dtype)
            ours, theirs = outcome(source, spec), outcome(table, spec)
            if isinstance(theirs, str):
                assert ours == theirs
            else:
                assert_same(ours, theirs)


def test_views_forms_and_unreadable_columns_are_kept(nothing_is_left):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"n": np.arange(5000), "odd": [object()] * 5000})
    local = rowdeal.open((np.arange(15000.0).reshape(-1, 3), frame)).filter(pc.field("n") > 99)
    source = distribute(local)
    assert_same_batches(source, local, columns=("0", "n"), shuffle=rowdeal.Window(300))
    assert view_of(source).reader.form == ("0", ["n", "odd"])
    with pytest.raises(rowdeal.DataError, match="column 'odd'"):
        source.take([0])


def test_a_mixture_moves_as_one_and_leaves_no_rows_in_the_source_itself(nothing_is_left):
    def documents(seed, dtype):
        rng = np.random.default_rng(seed)
        offsets = np.append(0, np.cumsum(rng.integers(400, size=1500)))
        tokens = pa.ListArray.from_arrays(offsets, rng.integers(99, size=offsets[-1], dtype=dtype))
        return rowdeal.open(pa.table({"tokens": tokens, "n": np.arange(1500, dtype=dtype)}))

    first, second = documents(0, np.int32), documents(1, np.int64)
    mixed = rowdeal.mix([first.split(0.5, 0.5)[1], second], [1, 2])
    packed = rowdeal.mix([part.packed("tokens", 50) for part in (first, second)], [1, 2])
    for local in (mixed, packed):
        source = distribute(local)
        assert_same_batches(source, local, 500)
        assert source.take([1000, 3]).equals(local.take([1000, 3]))
        sent = ray._private.worker.global_worker.get_serialization_context().serialize(source)
        assert sent.total_bytes < 100_000
        del sent
        if local is mixed:
            assert_same_batches(source.split(0.5, 0.5)[0], local.split(0.5, 0.5)[0], 500)


def test_files_of_very_different_sizes_arrive_whole_and_a_bad_one_is_named(
    nothing_is_left, tmp_path
):
    pytest.importorskip("PIL")
    contents = [bytes([number]) * (10 if number % 50 else 2_000_000) for number in range(120)]
    for number, content in enumerate(contents):
        (tmp_path / f"{number:03}.png").write_bytes(content)
    source, rows = distribute(rowdeal.open(tmp_path, format="files")), [1, 50, 2, 100, 50, 0, 3]
    assert source.take(rows)["bytes"].to_pylist() == [contents[row] for row in rows]
    loader = rowdeal.Loader(source, 1, columns=rowdeal.image("bytes", 8), shuffle=False)
    loader.seek(0, 77)
    with loader, pytest.raises(rowdeal.DataError, match=r"077\.png"):
        next(iter(loader))


def test_a_ray_data_set_runs_once_so_that_all_ranks_see_one_order(nothing_is_left):
    def widen(batch):
        ids = batch["id"]
        return {"id": ids, "noise": np.random.rand(len(ids)), "block": np.outer(ids, [1, 2])}

    source = distribute(ray.data.range(1000, override_num_blocks=5).map_batches(widen))
    table = source.to_arrow(["id", "noise"])
    assert sorted(table["id"].to_pylist()) == list(range(1000))
    for rank in range(2):
        with rowdeal.Loader(source, 500, rank=rank, world_size=2) as loader:
            (batch,), rows = list(loader), loader.row_indices(0, 0)
        assert_same(batch["noise"], table["noise"].to_numpy()[rows])
        assert_same(batch["block"], np.outer(table["id"].to_numpy()[rows], [1, 2]))


def test_data_beyond_the_object_stores_is_refused(nothing_is_left):
    rows = np.broadcast_to(np.float64(0.5), (1 << 20, 1024))
    start = time.monotonic()
    with pytest.raises(rowdeal.DataError, match=r"about 8,5\d\d,\d\d\d,\d\d\d bytes.*Add nodes"):
        distribute(rows)
    assert time.monotonic() - start < 60
