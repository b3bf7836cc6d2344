import copy
import multiprocessing
import pickle
from itertools import islice

import job_data
import numpy as np
import pytest
import torch
from job_data import IDS, epoch, lists, table
from torch.utils.data import ChainDataset, DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import rowdeal
from rowdeal.torch import Loader

multiprocessing.set_forkserver_preload(["rowdeal.torch", "numba"])


def ids(source=IDS, **options):
    return Loader(source, 4, columns="id", **options)


def wrap(loader, workers, method="fork", kind=DataLoader, **options):
    method = method if workers else None
    return kind(loader, None, num_workers=workers, multiprocessing_context=method, **options)


def check_every_type_arrives_as_a_tensor_or_a_list(folder):
    job_data.assert_takes_every_option(Loader, "device", "group")
    columns = {name: name for name in table().column_names}
    columns["half"] = rowdeal.col("x", torch.bfloat16)
    for transform in (None, lambda batch, rng: batch):
        loader = Loader(table(), 3, columns=columns, shuffle=False, transform=transform)
        assert isinstance(loader, IterableDataset)
        batch = next(iter(loader))
        assert batch["word"] == ["wörd 0", "wörd 1", "wörd 2"]
        assert lists(batch["list"]) == [[1, 2, 2], [0, 0, 1, 3]]
        assert batch["when"].tolist() == [0, 1, 2] and batch["half"].tolist() == [0, 0.5, 1]
        dtypes = [batch[name].dtype for name in ("id", "x", "odd", "when", "half")]
        assert dtypes == [torch.int64, torch.float32, torch.bool, torch.int64, torch.bfloat16]


def check_a_metric_ignores_the_world_size(folder):
    job_data.assert_a_metric_ignores_the_world_size(Loader)


def check_workers_change_no_batch_and_each_pass_is_a_new_epoch(folder):
    for method in ("fork", "forkserver"):
        for workers, persistent in [(0, False), (2, False), (2, True), (3, False), (3, True)]:
            if method == "forkserver" and (workers, persistent) not in [(2, False), (3, True)]:
                continue
            loader = ids()
            wrapped = wrap(loader, workers, method, persistent_workers=persistent)
            assert len(wrapped) == 13
            for number in range(2):
                torch.manual_seed(0)  # so that the workers' seeds cannot tell passes apart
                assert lists(wrapped) == epoch(number, 4)
            assert (loader.epoch, loader.state_dict()["epoch"]) == (2, 2)
            if persistent:
                loader.set_epoch(7)
                assert lists(wrapped) == epoch(7, 4)
                loader.seek(3, 9)
                assert lists(wrapped) == epoch(3, 4)[9:]
                assert lists(loader) == epoch(4, 4)
                assert lists(wrapped) == epoch(5, 4)


def check_lance_is_read_under_every_start_method(folder):
    import lance

    lance.write_dataset(table().append_column("blob", [[bytes(9000)] * 50]), folder / "t.lance")
    for method in ("fork", "forkserver", "spawn"):
        loader = Loader(folder / "t.lance", 4, columns=("id", "blob"))
        assert next(iter(loader))[0].tolist() == epoch(0, 4)[0]
        wrapped = wrap(loader, 2, method, persistent_workers=True, timeout=100)
        for number in range(2):
            assert lists(rows for rows, _ in wrapped) == epoch(number, 4)


def check_a_peek_under_workers_uses_an_epoch_unless_it_is_pinned(folder):
    loader = ids()
    wrapped = wrap(loader, 2, persistent_workers=True)
    next(iter(wrapped))
    with pytest.raises(RuntimeError, match=r"middle of epoch 0.*state_at"):
        loader.state_dict()
    assert lists(wrap(loader, 3)) == epoch(1, 4)
    loader.load_state_dict(loader.state_at(5, 2))
    for _ in range(2):
        loader.set_epoch(5)
        next(iter(wrapped))
    assert lists(wrapped) == epoch(5, 4)[2:]


def check_workers_on_several_ranks_need_set_epoch(folder):
    loader = ids(rank=1, world_size=2)
    with pytest.raises(RuntimeError, match="set_epoch"):
        list(wrap(loader, 2))
    loader.set_epoch(1)
    assert lists(wrap(loader, 2)) == epoch(1, 4, rank=1, world_size=2)
    ordered = {"rank": 1, "world_size": 2, "shuffle": False}
    assert lists(wrap(ids(**ordered), 3)) == epoch(0, 4, **ordered)


def check_workers_that_spill_or_outnumber_the_steps_change_no_batch(folder):
    import pyarrow.parquet as pq

    values = np.random.default_rng(0).random(400_000)
    pq.write_table(job_data.pa.table({"x": values}), folder / "t.parquet", row_group_size=10_000)
    for shuffle in (True, rowdeal.Window(20_000)):
        loader = Loader(folder / "t.parquet", 1000, columns="x", memory="3MB", shuffle=shuffle)
        wanted = np.concatenate([loader.row_indices(0, step) for step in range(len(loader))])
        np.testing.assert_array_equal(torch.cat(list(wrap(loader, 2))), values[wanted])
        loader.prepare()
        assert loader.stats()["fetcher"] == ("spill" if shuffle is True else "stream")
    assert lists(wrap(Loader(IDS, 30, columns="id"), 3)) == epoch(0, 30)


def check_a_stateful_data_loader_resumes_anywhere(folder):
    def two_epochs(wrapped):
        return lists(wrapped), lists(wrapped)

    for workers, persistent in [(0, False), (3, False), (2, True)]:
        options = {"kind": StatefulDataLoader, "persistent_workers": persistent}
        wrapped, states = wrap(ids(), workers, **options), []
        list(wrapped)
        for _ in wrapped:
            states.append(copy.deepcopy(wrapped.state_dict()))
        states.append(wrapped.state_dict())
        for steps in (1, 5, 12, 13, 14):
            resumed = wrap(ids(), workers, **options)
            resumed.load_state_dict(pickle.loads(pickle.dumps(states[steps - 1])))
            wanted = (
                (epoch(1, 4)[steps:], epoch(2, 4)) if steps < 14 else (epoch(2, 4), epoch(3, 4))
            )
            assert two_epochs(resumed) == wanted, (workers, steps)
    other = wrap(Loader(IDS, 5, columns="id"), 2, **options)
    other.load_state_dict(states[3])
    with pytest.raises(ValueError, match="same batch size"):
        list(other)


class Doubled(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (batch * 2 for batch in self.make())


def check_a_loader_inside_another_data_set_is_still_dealt_once(folder):
    loader = ids()
    wrapped = wrap(Doubled(lambda: loader), 2)
    for number in range(2):
        assert lists(batch // 2 for batch in wrapped) == epoch(number, 4)
    chained = wrap(ChainDataset([ids(shuffle=False), loader]), 2, persistent_workers=True)
    with pytest.raises(RuntimeError, match="inside another data set"):
        list(chained)
    for each in (chained, wrap(chained.dataset, 2, persistent_workers=True)):
        for number, steps in [(4, 10), (5, 26)]:  # the first pass reaches the loader in one worker
            loader.set_epoch(number)
            found = lists(islice(each, steps))
        assert sorted(found) == sorted(epoch(0, 4, shuffle=False) + epoch(5, 4))
    made_late = wrap(Doubled(lambda: ids(shuffle=False)), 2)
    assert lists(batch // 2 for batch in made_late) == epoch(0, 4, shuffle=False)
    with pytest.raises(RuntimeError, match="cannot count epochs"):
        list(wrap(Doubled(ids), 2))


def check_wrappings_that_cannot_be_right_are_refused(folder):
    for workers in (0, 2):
        with pytest.raises(ValueError, match="batch_size=None"):
            list(DataLoader(ids(), num_workers=workers))
    with pytest.raises(ValueError, match="leave out `device`"):
        list(wrap(ids(device="meta"), 2))


def check_a_data_error_keeps_its_message_through_workers(folder):
    loader = Loader(job_data.with_a_null(folder), 4, columns="n")
    with pytest.raises(rowdeal.DataError, match=r"holes.parquet, row 20.*'n'.*fill"):
        list(wrap(loader, 2))


def check_a_copy_has_a_position_of_its_own(folder):
    loader = ids()
    list(wrap(loader, 2))
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert lists(wrap(twin, 2)) == epoch(1, 4)
    assert loader.epoch == 1


def check_copying_ahead_to_a_device_keeps_the_position_and_errors_in_their_place(folder):
    def fail(batch, rng):
        if 20 in batch:
            raise KeyError("twenty")
        return batch

    loader, seen = ids(device="meta", shuffle=False, transform=fail), []
    assert [batch.device.type for batch in islice(loader, 2)] == ["meta"] * 2
    assert loader.state_dict()["position"] == 8
    with pytest.raises(KeyError, match="twenty"):
        seen.extend(loader.steps(9))
    assert (len(seen), loader.step) == (3, 5)
    for device in ("cuda:99", "abacus"):
        with pytest.raises(ValueError, match=device):
            ids(device=device)
