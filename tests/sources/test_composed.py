"""Views on top of each other, on every fetcher."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowdeal
from rowdeal import loader as loader_module
from rowdeal.fetch.build import build_in_memory
from rowdeal.fetch.disk_build import on_disk
from rowdeal.fetch.points import Points
from rowdeal.fetch.resident import Resident
from rowdeal.fetch.spill import Spill
from rowdeal.fetch.stream import Stream
from rowdeal.sources import view_of
from viewing import documents

GLOBAL_BATCH = 12


def cramped(job):
    job.memory = 40_000  # so that an epoch has many windows
    return job


FETCHERS = {
    "points": Points,
    "resident": lambda job: Resident(job, build_in_memory(job, 1 << 30)),
    "spill": lambda job: on_disk(job, lambda disk: Spill(cramped(job), disk)),
    "stream": lambda job: Stream(cramped(job), 1, 1),
}


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("documents"), np.random.default_rng(0)
    tables = [documents(random.zipf(1.6, 400).clip(0, 300) - 1, k * 10**6) for k in range(2)]
    pq.write_table(tables[0], folder / "a.parquet", row_group_size=64)
    wide = pa.schema({"id": pa.int64(), "tokens": pa.large_list(pa.int64())})
    pyarrow.feather.write_feather(tables[1].cast(wide), folder / "b.arrow", chunksize=100)
    a, b = (
        rowdeal.open(folder / name).filter(pc.field("id") >= 30).split(0.8, 0.2)[0]
        for name in ("a.parquet", "b.arrow")
    )
    mixed = rowdeal.mix([a, b.weighted("id")], [2, 1], rows=400)
    packed = [a.packed("tokens", 32, separator=-1), b.weighted("id").packed("tokens", 32)]
    return {
        "mixed": (mixed, True),
        "packed mix": (mixed.packed("tokens", 32, separator=0), True),
        "mix of packed": (rowdeal.mix(packed, [1, 3]), True),
        "packed, in windows": (packed[0], rowdeal.Window(20, lanes=2)),
        "packed, in order": (packed[0], False),
    }


def run(view, fetcher, world_size, steps, state=None):
    """The tokens of each step's real rows over all ranks, by position; and the state after."""
    source, shuffle = view
    columns = rowdeal.padded("tokens", 32), rowdeal.not_padding()
    options = {"columns": columns, "shuffle": shuffle, "last": "pad", "world_size": world_size}
    ranks, states = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loader_module, "choose", lambda job, _: (FETCHERS[fetcher](job), "asked"))
        for rank in range(world_size):
            with rowdeal.Loader(source, GLOBAL_BATCH // world_size, rank=rank, **options) as loader:
                if state is not None:
                    loader.load_state_dict(json.loads(json.dumps(state)))
                ranks.append(list(loader.steps(steps)))
                states.append(loader.state_dict())
    assert all(other == states[0] for other in states)
    found = []
    for step in zip(*ranks, strict=True):
        tokens, real = (np.stack(arrays, 1) for arrays in zip(*step, strict=True))
        found.append(tokens[real].tolist())
    return found, states[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mixed", "packed mix", "mix of packed", "packed, in windows", "packed, in order"]
)
def test_a_run_stopped_at_any_step_resumes_on_another_world_size_and_fetcher(views, name):
    view, total = views[name], 90
    unbroken = {size: run(view, "resident", size, total) for size in (1, 3)}
    assert unbroken[1][1]["epoch"] >= 1
    if view[1] is not False:  # whose lanes are those of the first world size
        assert unbroken[1][0] == unbroken[3][0]
    fetchers = st.sampled_from(sorted(FETCHERS))

    @settings(max_examples=8)
    @given(st.integers(0, total), st.sampled_from([1, 3]), fetchers, st.integers(1, 4), fetchers)
    def check(stop, first_size, first_fetcher, then_size, then_fetcher):
        before, state = run(view, first_fetcher, first_size, stop)
        copy = pickle.loads(pickle.dumps(view))
        after, _ = run(copy, then_fetcher, then_size, total - stop, state)
        assert before + after == unbroken[first_size][0]

    check()


@pytest.mark.parametrize("fetcher", ["points", "spill", "stream"])
def test_every_fetcher_gives_the_same_mixed_and_packed_rows(views, fetcher):
    for name in ("packed mix", "mix of packed"):
        assert run(views[name], fetcher, 1, 30) == run(views[name], "resident", 1, 30)


@pytest.mark.parametrize("name", ["mixed", "packed mix", "mix of packed", "packed, in order"])
def test_a_view_whose_rows_are_moved_deals_the_same_and_lets_go_of_the_old(views, name):
    """As `rowdeal.ray.distribute` moves them."""
    source, shuffle = views[name]

    def into_memory(reader):
        held = view_of(pa.Table.from_batches(reader.scan(reader.schema.names))).reader
        held.starts = reader.starts
        return held

    moved = rowdeal.Source(view_of(source).moved(into_memory))
    assert b"a.parquet" in pickle.dumps(source) and b"a.parquet" not in pickle.dumps(moved)
    assert moved.to_arrow() == source.to_arrow()
    assert run((moved, shuffle), "points", 1, 5)[0] == run(views[name], "points", 1, 5)[0]


def test_indexes_count_against_the_memory():
    source = rowdeal.open({"weight": np.ones(200_000, np.int8)})
    assert next(iter(rowdeal.Loader(source, 8, memory="1MiB")))
    with pytest.raises(ValueError, match="raise memory to at least 1,7"):
        rowdeal.Loader(source.weighted("weight"), 8, memory="1MiB").prepare()


CHILD = """
import pickle, sys
import torch
from rowdeal.torch import Dataset, Loader

mixed, packed = pickle.load(sys.stdin.buffer)
loader = Loader(mixed, 5)
batches = list(torch.utils.data.DataLoader(loader, None, num_workers=2))
assert len(batches) == len(loader) and batches[0]["segment_ids"].dtype == torch.int32
tokens = [batch["tokens"].tolist() for batch in batches]
pickle.dump([tokens, Dataset(packed, "tokens")[3].tolist()], sys.stdout.buffer)
"""


@pytest.mark.slow
def test_another_process_and_its_workers_get_the_same_packed_tensors(views):
    sources = views["mix of packed"][0], views["packed, in order"][0]
    done = subprocess.run(
        [sys.executable, "-c", CHILD], input=pickle.dumps(sources), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    batches, item = pickle.loads(done.stdout)
    loader = rowdeal.Loader(sources[0], 5, columns="tokens")
    assert batches == [batch.tolist() for batch in loader]
    assert item == sources[1].take([3])["tokens"][0].as_py()
