import itertools
import multiprocessing
import os
import pickle
from collections import namedtuple

import job_data
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from job_data import ROWS, flat, lists, table
from torch.utils import data
from torch.utils.data import DataLoader, default_collate

import rowdeal
from rowdeal.torch import Dataset, Loader

multiprocessing.set_forkserver_preload(["rowdeal.torch", "numba"])
FEATURES, LABELS = np.arange(ROWS * 3, dtype=np.float32).reshape(-1, 3), np.arange(ROWS)


def check_items_have_the_shape_of_the_data(folder):
    pairs = Dataset((FEATURES, LABELS))
    assert len(pairs) == ROWS and type(pairs[0]) is tuple
    for index in (-1, ROWS - 1, np.int64(-1), torch.tensor(ROWS - 1)):
        assert lists(pairs[index]) == [FEATURES[-1].tolist(), ROWS - 1]
    assert pairs[5:1:-2][1].tolist() == pairs[[5, 3 - ROWS]][1].tolist() == [5, 3]
    assert [int(label) for _, label in pairs] == LABELS.tolist()
    item = Dataset(table())[3]
    assert item["list"].tolist() == [3, 3, 3] and item["word"] == "wörd 3" and item["when"] == 3
    items = Dataset(table(), "list").__getitems__([4, -1, 2, 2])
    assert lists(items) == [[], [49], [2, 2], [2, 2]]
    assert pickle.loads(pickle.dumps(pairs))[7][1] == 7


def check_views_are_indexed_by_their_own_rows_or_refused(folder):
    source = rowdeal.open(table())
    odd = Dataset(source.filter(pc.field("odd")), ("id", rowdeal.row_index()))
    assert len(odd) == 25 and lists(odd[2]) == [5, 2]
    assert Dataset(source.packed("list", 4), "list")[0].tolist() == [1, 2, 2, 3]
    with pytest.raises(ValueError, match="sampler"):
        Dataset(source.balanced("odd"))


def check_bad_indices_and_data_are_clear_errors(folder):
    dataset = Dataset(LABELS)
    for index in (ROWS, -ROWS - 1, [0] * 100 + [ROWS], 1 << 80):
        with pytest.raises(IndexError, match="has 50 rows"):
            dataset[index]
    for index in (1.0, "id", [0.5], [[1]], [True, False]):
        with pytest.raises(TypeError):
            dataset[index]
    with pytest.raises(rowdeal.DataError, match=r"holes.parquet, row 20.*'n'.*fill"):
        list(DataLoader(Dataset(job_data.with_a_null(folder), ("n", "word")), 4, num_workers=2))


def check_the_default_collate_function_gives_what_it_would_make_of_the_items(folder):
    def same(one, other):
        assert type(one) is type(other)
        if isinstance(one, torch.Tensor):
            assert one.dtype == other.dtype and torch.equal(one, other)
        elif isinstance(one, dict | list | tuple):
            for key in one if isinstance(one, dict) else range(max(len(one), len(other))):
                same(one[key], other[key])
        else:
            assert one == other

    pair = namedtuple("pair", "a b")
    nested = {"a": (rowdeal.stack(["x", "odd"]), "word"), "b": pair("id", "word"), "c": "word"}
    for columns in ("id", "word", nested, rowdeal.padded("list"), ("id", "list")):
        dataset = Dataset(table(), columns)
        for wrapped in (dataset, data.Subset(dataset, range(ROWS)), data.StackDataset(dataset)):
            (batch,) = DataLoader(wrapped, batch_sampler=[[3, 7, 11]])
            same(batch, default_collate([wrapped[row] for row in (3, 7, 11)]))
    (items,) = DataLoader(Dataset(table(), ["id", "list"]), ROWS, collate_fn=list)
    assert type(items[5]) is dict and items[5]["list"].tolist() == [5]


def check_samplers_choose_the_rows(folder):
    dataset = Dataset(LABELS)
    shuffled = DataLoader(dataset, 8, shuffle=True)
    first, second = flat(lists(shuffled)), flat(lists(shuffled))
    assert sorted(first) == sorted(second) == LABELS.tolist() and first != second
    weights = [float(row == 9) for row in range(ROWS)]
    distributed = data.DistributedSampler(dataset, 2, 1)
    for sampler in (data.WeightedRandomSampler(weights, 5), distributed):
        assert flat(lists(DataLoader(dataset, 8, sampler=sampler))) == list(sampler)
    batches = data.BatchSampler(distributed, 8, False)
    assert lists(DataLoader(dataset, None, sampler=batches)) == list(batches)


def check_a_transform_draws_from_torchs_generator(folder):
    dataset = Dataset(LABELS, transform=lambda x, rng: {"x": x, "noise": rng.random(len(x))})

    def noise(seed):
        torch.manual_seed(seed)
        loader = DataLoader(dataset, 10, num_workers=2, multiprocessing_context="fork")
        return flat(batch["noise"].tolist() for batch in loader)

    assert noise(0) == noise(0) != noise(1) and len(set(noise(0))) == ROWS


def with_holdings(items):
    """The batch, and where this worker's rows lie."""
    fetcher = data.get_worker_info().dataset._fetcher
    store = getattr(fetcher, "store", None)
    shared = getattr(fetcher.job.reader, "shared", False)
    return default_collate(items), "shared" if shared else type(store).__name__, id(store)


def check_workers_read_every_source_without_a_copy_each(folder):
    import lance

    rows = table().append_column("blob", [[bytes(9000)] * ROWS])
    pq.write_table(rows, folder / "t.parquet")
    lance.write_dataset(rows, folder / "t.lance")
    for source, columns, method, holding in [
        (table(), ("id", "x"), "fork", "Store"),
        (table(), ("id", "x"), "forkserver", "shared"),
        (table(), ("id", "x"), "spawn", "shared"),
        (folder / "t.parquet", ("id", "x"), "forkserver", "MappedStore"),
        (folder / "t.lance", ("id", "blob"), "fork", "NoneType"),
        (folder / "t.lance", ("id", "blob"), "forkserver", "NoneType"),
    ]:
        dataset = Dataset(source, columns)
        options = {"multiprocessing_context": method, "collate_fn": with_holdings, "timeout": 100}
        batches, holdings, stores = zip(
            *DataLoader(dataset, 8, num_workers=2, **options), strict=True
        )
        assert flat(lists(batch[0] for batch in batches)) == LABELS.tolist()
        assert set(holdings) == {holding}
        assert holding != "Store" or set(stores) == {id(dataset._fetcher.store)}


def check_hugging_faces_trainer_trains_and_resumes(folder):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, ids, labels):
            seen.append(ids.tolist())
            return {"loss": (super().forward(x / 100)[:, 0] - labels).square().mean()}

    def train(resume=None):
        torch.manual_seed(0)
        dataset = Dataset({"x": FEATURES, "ids": LABELS, "labels": FEATURES[:, 0]})
        options = {"num_train_epochs": 2, "per_device_train_batch_size": 8, "save_steps": 9}
        arguments = TrainingArguments(os.fspath(folder), use_cpu=True, report_to=[], **options)
        model = Model(3, 1)
        Trainer(model, arguments, train_dataset=dataset).train(resume)
        return model.weight

    seen = []
    weight, whole = train(), seen
    assert sorted(flat(whole[:7])) == sorted(flat(whole[7:])) == LABELS.tolist()
    assert whole[:7] != whole[7:]
    seen = []
    assert torch.equal(train(os.fspath(folder / "checkpoint-9")), weight) and seen == whole[9:]


def check_accelerate_on_one_process_deals_and_resumes_a_loader(folder):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared(workers=0, **options):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        return accelerator.prepare(DataLoader(Loader(LABELS, 4), None, num_workers=workers))

    for wrapped in (prepared(), prepared(2), prepared(dispatch_batches=False)):
        assert [lists(wrapped), lists(wrapped)] == [job_data.epoch(0, 4), job_data.epoch(1, 4)]
    wrapped, resumed = (prepared(use_stateful_dataloader=True) for _ in range(2))
    head = lists(itertools.islice(wrapped, 5))
    resumed.load_state_dict(wrapped.state_dict())
    assert head + lists(resumed) == job_data.epoch(0, 4)

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(Loader(LABELS, 4, device=accelerator.device))
    accelerator.register_for_checkpointing(loader)
    list(loader.steps(15))
    accelerator.save_state(folder)
    loader.seek(0)
    accelerator.load_state(folder)
    assert lists(loader) == job_data.epoch(1, 4)[2:]
