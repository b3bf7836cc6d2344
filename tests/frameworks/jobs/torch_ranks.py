import datetime
import os

import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from job_data import IDS, ROWS, epoch, flat, lists, table
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import rowdeal
from framework_jobs import place
from rowdeal.torch import Loader

RANK, PORTS = place()
EARLY = Loader(IDS, 4, columns="id")  # before anything says that there are ranks
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(PORTS[0]), WORLD_SIZE="2")
os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), LOCAL_WORLD_SIZE="2")
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))


def ids(**options):
    return Loader(IDS, 4, columns="id", **options)


def mine(number, **options):
    return epoch(number, 4, rank=RANK, world_size=2, **options)


def assert_dealt_once(epochs, rows=ROWS):
    """Over both ranks: every row once, equal steps, and another order in each epoch."""
    ranks = [None, None]
    dist.all_gather_object(ranks, epochs)
    for first, second in zip(*ranks, strict=True):
        assert len(first) == len(second)
        assert len(set(flat(first + second))) == len(flat(first + second)) == rows
    assert len({str(batches) for batches in epochs}) == len(epochs) > 1


def check_ranks_come_from_the_process_group_at_each_pass(folder):
    assert_dealt_once([lists(EARLY), lists(EARLY)])
    alone = [dist.new_group([0]), dist.new_group([1])]
    assert lists(ids(group=alone[RANK])) == epoch(0, 4)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "model"))
    assert lists(ids(group=mesh["data"])) == epoch(0, 4)
    assert lists(ids(group=mesh["model"])) == mine(0)


def check_ranks_that_disagree_raise(folder):
    for wrap in (iter, lambda loader: DataLoader(loader, None, num_workers=1)):
        loader = ids(seed=RANK)
        loader.set_epoch(0)
        if RANK == 0:
            list(wrap(loader))  # it is first, and waits for nobody
        dist.barrier()
        if RANK == 0:
            dist.barrier()
        with pytest.raises(ValueError, match=r"seed \+ rank"):
            list(wrap(loader))
        if RANK == 1:
            dist.barrier()


def check_workers_deal_their_ranks_share_though_one_rank_peeks(folder):
    # A spawned worker sees only the launcher's variables, which know nothing of the group.
    alone = ids(group=[dist.new_group([0]), dist.new_group([1])][RANK])
    spawned = DataLoader(alone, None, num_workers=1, multiprocessing_context="spawn")
    assert RANK or lists(spawned) == epoch(0, 4)
    loader, epochs = ids(), []
    wrapped = DataLoader(loader, None, num_workers=2, multiprocessing_context="fork")
    for number in range(2):
        loader.set_epoch(number)
        if RANK:
            next(iter(wrapped))
        epochs.append(lists(wrapped))
    assert_dealt_once(epochs)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = {}, []

    def training_step(self, batch):
        self.trained.setdefault(self.current_epoch, []).append(batch.tolist())
        return (self.weight - batch.float().mean()) ** 2

    def validation_step(self, batch):
        self.validated.append(batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 3, **quiet}
    return lightning.Trainer(
        callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **options
    )


def fit(train, validate=None, resume=None, **options):
    model = Recorder()
    trainer(**options).fit(model, train, validate, ckpt_path=resume)
    return model


def check_lightning_deals_every_row_once_after_its_sanity_check(folder):
    model = fit(ids(), ids(shuffle=False))
    assert_dealt_once(list(model.trained.values()))
    assert model.trained == {number: mine(number) for number in range(3)}
    ordered = mine(0, shuffle=False)
    assert model.validated == ordered[:2] + ordered * 3
    wrapped = fit(DataLoader(ids(), None))
    assert wrapped.trained == model.trained
    with pytest.raises(RuntimeError, match="Under Lightning, return the loader itself"):
        fit(DataLoader(ids(), None, num_workers=1, multiprocessing_context="fork"))


def check_lightning_predicts_each_ranks_rows(folder):
    model = Recorder()
    model.predict_step = lambda batch: batch
    found = trainer().predict(model, ids(shuffle=False))
    assert lists(found) == mine(0, shuffle=False)


def check_lightning_resumes_as_the_unbroken_run_went_on(folder):
    for limit, per_epoch, steps in [(None, 7, (1, 7, 10)), (3, 3, (3, 4)), (1, 1, (1,))]:
        place = folder / str(limit)
        every_step = ModelCheckpoint(place, "{step}", every_n_train_steps=1, save_top_k=-1)

        class AtEpochEnd(ModelCheckpoint):
            pass

        every_epoch = AtEpochEnd(place, "{epoch}", save_top_k=-1)
        whole = fit(ids(), callbacks=[every_step, every_epoch], limit_train_batches=limit)
        assert whole.trained == {number: mine(number)[:limit] for number in range(3)}
        dist.barrier()
        for name, done in [("epoch=0", per_epoch), *((f"step={n}", n) for n in steps)]:
            resumed = fit(ids(), resume=place / f"{name}.ckpt", limit_train_batches=limit)
            assert flat(resumed.trained.values()) == flat(whole.trained.values())[done:], name
            assert resumed.weight == whole.weight


def prepared(loader, workers=0, **options):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    assert accelerator.num_processes == 2
    return accelerator.prepare(DataLoader(loader, None, num_workers=workers))


def check_accelerate_deals_every_row_once(folder):
    os.environ["WORLD_SIZE"] = "2"  # Lightning removes it
    bare = Accelerator(cpu=True).prepare(ids())
    assert_dealt_once([lists(bare), lists(bare)])
    for last, rows in [("keep", ROWS), ("drop", 48)]:
        loader = ids(last=last)
        wrapped = prepared(loader)
        epochs = [lists(wrapped), lists(wrapped)]
        assert_dealt_once(epochs, rows)
        assert len(wrapped) == len(epochs[0]) == len(mine(0, last=last))
        assert loader.state_dict()["epoch"] == 2
    wrapped = prepared(Loader(IDS, 8, columns=("id", rowdeal.not_padding()), last="pad"))
    assert_dealt_once([[rows[real].tolist() for rows, real in wrapped] for _ in range(2)])


def check_accelerate_is_refused_on_every_rank_where_it_would_lose_or_repeat_rows(folder):
    for wrapped, message in [
        (prepared(Loader(table(21), 4, columns="id")), "do not divide by 2"),
        (prepared(Loader(table(), 4)), "strings or unpadded lists"),
        (prepared(ids(), workers=2), "worker processes"),
        (prepared(ids(), use_stateful_dataloader=True), "use_stateful_dataloader"),
        (prepared(ids(), dispatch_batches=False), "dispatch_batches=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            list(wrapped)
    dist.barrier()
