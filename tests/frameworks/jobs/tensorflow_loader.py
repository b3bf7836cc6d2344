import gc
import threading
import time
import weakref
from itertools import islice

import job_data
import keras
import numpy as np
import pytest
import tensorflow as tf
from job_data import IDS, ROWS, epoch, flat, lists, table

import rowdeal
from rowdeal.tensorflow import Loader

(CPU,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(CPU, [tf.config.LogicalDeviceConfiguration()] * 2)
MIRRORED = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

COLUMNS = (
    {"both": rowdeal.stack(["x", "odd"]), "list": "list", "word": "word", "when": "when"},
    (rowdeal.padded("list"), rowdeal.col("x", tf.bfloat16), "odd"),
)


def ids(**options):
    return Loader(IDS, 4, columns="id", **options)


def values(batch):
    return tf.nest.map_structure(
        lambda t: t.to_list() if isinstance(t, tf.RaggedTensor) else t.numpy().tolist(), batch
    )


def check_every_type_arrives_as_a_tensor(folder):
    job_data.assert_takes_every_option(Loader)
    for transform in (None, lambda batch, rng: batch):
        loader = Loader(table(), 3, columns=COLUMNS, shuffle=False, transform=transform)
        features, targets = values(next(iter(loader)))
        assert features == {
            "both": [[0, 0], [0.5, 1], [1, 0]],
            "list": [[], [1], [2, 2]],
            "word": [f"wörd {i}".encode() for i in range(3)],
            "when": [0, 1, 2],
        }
        assert targets == ([[0, 0], [1, 0], [2, 2]], [0, 0.5, 1], [False, True, False])


def check_a_metric_ignores_the_world_size(folder):
    job_data.assert_a_metric_ignores_the_world_size(Loader)


def check_the_data_set_has_an_exact_spec_and_the_loaders_batches(folder):
    for last, rows, transform in [
        ("keep", None, None),
        ("drop", 3, None),
        ("drop", 3, lambda b, _: b),
    ]:
        loader = Loader(table(), 3, columns=COLUMNS, last=last, transform=transform)
        dataset = loader.as_dataset()
        assert dataset.element_spec == (
            {
                "both": tf.TensorSpec([rows, 2], tf.float32),
                "list": tf.RaggedTensorSpec([rows, None], tf.int64, 1),
                "word": tf.TensorSpec([rows], tf.string),
                "when": tf.TensorSpec([rows], tf.int64),
            },
            (
                tf.TensorSpec([rows, None], tf.int64),
                tf.TensorSpec([rows], tf.bfloat16),
                tf.TensorSpec([rows], tf.bool),
            ),
        )
        assert dataset.cardinality() == len(dataset.batch(1)) == len(loader)
        found = [values(batch) for batch in dataset]
        loader.seek(0)
        assert found == [values(batch) for batch in loader]
    options = {"rank": 1, "world_size": 3}  # the last two steps share their rows
    assert lists(ids(**options).as_dataset()) == epoch(0, 4, **options)


def check_batches_that_are_kept_never_change(folder):
    data = np.arange(1_000_000).reshape(-1, 10)
    for size in (512, 333):  # aligned, and not
        loader = Loader(data, size)
        dataset = loader.as_dataset()
        kept = [list(dataset), list(loader), list(dataset)]
        for number, batches in enumerate(kept):
            rows = flat(epoch(number, size, len(data)))
            np.testing.assert_array_equal(tf.concat([b + 0 for b in batches], 0), data[rows])


def check_each_iterator_that_is_read_is_a_new_epoch_unless_one_is_pinned(folder):
    loader = ids()
    dataset = loader.as_dataset()
    iter(dataset)
    assert lists(dataset) == epoch(0, 4)
    next(iter(dataset))
    assert lists(dataset.repeat(2).prefetch(5)) == epoch(2, 4) + epoch(3, 4)
    loader.set_epoch(9)
    next(iter(dataset))
    assert lists(dataset) == epoch(9, 4)
    with pytest.warns(UserWarning, match="pins that epoch"):
        assert lists(dataset.repeat(2)) == epoch(9, 4) * 2
    loader.seek(1, 11)
    assert lists(dataset) + lists(dataset) == epoch(1, 4)[11:] + epoch(2, 4)


def check_epochs_of_different_lengths_are_dealt_whole(folder):
    source = rowdeal.open(table()).split(0.3, 0.7)[0].weighted("x").packed("list", 2)
    loader, twin = (Loader(source, 2, columns="list") for _ in range(2))
    dataset = loader.as_dataset()
    epochs = [lists(dataset) for _ in range(4)]
    assert epochs == [lists(twin) for _ in range(4)] and len(set(map(len, epochs))) > 1


def check_the_state_counts_batches_taken_and_not_those_prefetched(folder):
    loader = ids()
    running = iter(loader.as_dataset().map(tf.identity).prefetch(100))
    assert lists(islice(running, 5)) == epoch(0, 4)[:5]
    time.sleep(0.1)
    resumed = ids()
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed.as_dataset()) == epoch(0, 4)[5:]

    loader = ids()
    running = iter(loader.as_dataset())
    next(running)
    tf.function(lambda iterator: next(iterator))(running)  # Python cannot count these
    with pytest.raises(RuntimeError, match="state_at"):
        loader.state_dict()
    assert loader.state_at(0, 2)["position"] == 8
    list(running)
    assert loader.state_dict() == loader.state_at(1, 0)


def check_bad_data_and_specs_are_clear_errors(folder):
    source = job_data.with_a_null(folder)
    with pytest.raises(tf.errors.OpError, match=r"DataError: .*holes.parquet, row 20.*fill"):
        list(Loader(source, 4, columns="word").as_dataset())
    with pytest.raises(rowdeal.DataError, match=r"holes.parquet, row 20.*'word'.*fill"):
        list(Loader(source, 4, columns="word"))
    with pytest.raises(rowdeal.DataError, match=r"null string in batch\['word'\]"):
        list(Loader(source, 4, columns=["word"], transform=lambda batch, rng: batch))

    loader = ids(transform=lambda rows, rng: {"a": np.zeros((len(rows), rows[0]))})
    with pytest.raises(tf.errors.OpError, match=r"batch\['a'\].*element_spec"):
        list(loader.as_dataset())
    loader.seek(0)
    widths = [
        b["a"].shape[1] for b in loader.as_dataset({"a": tf.TensorSpec([None, None], "float64")})
    ]
    assert widths == [rows[0] for rows in epoch(0, 4)]
    with pytest.raises(tf.errors.OpError, match="element_spec is"):
        list(loader.as_dataset({"b": tf.TensorSpec([None])}))
    with pytest.raises(TypeError, match="element_spec must be"):
        loader.as_dataset(tf.float32)


def per_replica(distributed):
    return [lists(MIRRORED.experimental_local_results(step)) for step in distributed]


def check_each_replica_is_a_rank(folder):
    loader = ids()
    distributed = loader.distribute(MIRRORED)
    assert len(loader) == distributed.cardinality == 7

    def wanted(number):
        ranks = [epoch(number, 4, rank=rank, world_size=2) for rank in range(2)]
        return list(map(list, zip(*ranks, strict=True)))

    assert [per_replica(distributed) for _ in range(2)] == [wanted(0), wanted(1)]
    loader.load_state_dict(loader.state_at(4, 3))
    assert per_replica(distributed) == wanted(4)[3:]
    assert lists(loader) == epoch(5, 4)
    split = per_replica(MIRRORED.experimental_distribute_dataset(loader.as_dataset()))
    assert list(map(flat, split)) == epoch(6, 4)
    with pytest.raises(ValueError, match="leave out rank"):
        ids(world_size=1).distribute(MIRRORED)


class Recorder(keras.Sequential):
    def train_step(self, data):
        tf.numpy_function(lambda rows: SEEN.append(rows[:, 0].tolist()), [data[0]], [])
        return super().train_step(data)


SEEN = []


def model(strategy=None, **options):
    with (strategy or tf.distribute.get_strategy()).scope():
        made = Recorder([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
        made.compile(keras.optimizers.SGD(0.0), "mae", jit_compile=False, **options)
    return made


def pairs(**options):
    return Loader(IDS, 4, columns=(rowdeal.stack(["id"], "float32"), "id"), **options)


def fit(trained, data, *callbacks, **options):
    SEEN.clear()
    trained.fit(data, verbose=0, shuffle=False, callbacks=list(callbacks), **options)
    return list(SEEN)


def saver(loader, states):
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(loader.state_dict())
    )


def check_keras_fits_evaluates_predicts_and_resumes(folder):
    trained, loader, states = model(), pairs(), []
    ordered = pairs(shuffle=False).as_dataset()
    dataset = loader.as_dataset().prefetch(50)
    seen = fit(trained, dataset, saver(loader, states), epochs=3, validation_data=ordered)
    assert seen == epoch(0, 4) + epoch(1, 4) + epoch(2, 4)
    assert trained.evaluate(ordered, verbose=0) == 0
    assert trained.predict(ordered, verbose=0)[:, 0].tolist() == list(range(ROWS))
    resumed = pairs()
    resumed.load_state_dict(states[16])
    assert fit(trained, resumed.as_dataset(), epochs=3, initial_epoch=resumed.epoch) == seen[17:]


def check_the_callback_counts_steps_that_keras_takes_in_a_graph(folder):
    trained, whole = model(steps_per_execution=3), flat(epoch(n, 4) for n in range(4))
    loader, states = pairs(), []
    assert (
        fit(trained, loader.as_dataset(), saver(loader, states), loader.callback(), epochs=2)
        == whole[:26]
    )
    places = [(0, 3), (0, 6), (0, 9), (0, 12), (1, 0), (1, 3)]
    assert states[:6] == [loader.state_at(*place) for place in places]
    loader.load_state_dict(states[1])
    endless = loader.as_dataset().repeat().prefetch(30)
    assert fit(trained, endless, loader.callback(), epochs=2, steps_per_epoch=12) == whole[6:30]
    assert (loader.epoch, loader.step) == (2, 4)


def check_keras_resumes_under_a_strategy_despite_its_peek(folder):
    def steps(seen):
        return [sorted(flat(seen[at : at + 2])) for at in range(0, len(seen), 2)]

    trained, loader, states = model(MIRRORED), pairs(), []
    whole = [sorted(rows) for number in range(3) for rows in epoch(number, 8)]
    data = loader.distribute(MIRRORED)
    assert steps(fit(trained, data, loader.callback(), saver(loader, states), epochs=3)) == whole
    loader.load_state_dict(states[9])
    assert steps(fit(trained, data, loader.callback(), epochs=2)) == whole[10:]
    assert loader.state_dict() == loader.state_at(3, 0)
    seen = flat(fit(trained, loader.as_dataset(), epochs=2))
    assert sorted(seen[:ROWS]) == sorted(seen[ROWS:]) == list(range(ROWS))
    assert seen[:ROWS] != seen[ROWS:]


def check_a_closed_or_dropped_loader_leaves_no_threads(folder):
    def threads():
        gc.collect()
        return sum(thread.name == "rowdeal" for thread in threading.enumerate())

    before, loader = threads(), ids()
    dataset = loader.as_dataset()
    list(dataset)
    assert threads() > before
    loader.close()
    assert threads() <= before
    assert lists(dataset) == epoch(1, 4)
    alive = weakref.ref(loader)
    del loader, dataset
    assert [threads() for _ in range(3)][-1] <= before and alive() is None
