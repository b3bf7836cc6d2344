import os

import tensorflow as tf
from job_data import IDS, ROWS, epoch, flat, lists

from framework_jobs import place, tf_config
from rowdeal.tensorflow import Loader

RANK, PORTS = place()
os.environ.update(tf_config(PORTS, RANK))
STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()


@tf.function
def gather(rows):
    """The step's rows on all workers. TensorFlow's own gather crashes on empty batches."""
    counts = STRATEGY.run(lambda rows: tf.reduce_sum(tf.one_hot(rows, ROWS), 0), (rows,))
    return tf.repeat(tf.range(ROWS), tf.cast(STRATEGY.reduce("SUM", counts, None), tf.int32))


def assert_dealt_once(distributed):
    """Each step is a collective, so the workers must take equally many."""
    first, second = ([gather(rows).numpy().tolist() for rows in distributed] for _ in range(2))
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(ROWS))
    assert first != second


def check_each_worker_gets_its_own_full_batches(folder):
    loader = Loader(IDS, 4, columns="id")
    distributed = loader.distribute(STRATEGY)
    assert_dealt_once(distributed)
    found = lists(STRATEGY.experimental_local_results(rows)[0] for rows in distributed)
    assert found == epoch(2, 4, rank=RANK, world_size=2)


def check_a_strategy_loses_no_rows_of_as_dataset(folder):
    dataset = Loader(IDS, 4, columns="id").as_dataset()
    assert_dealt_once(STRATEGY.experimental_distribute_dataset(dataset))
    assert_dealt_once(STRATEGY.distribute_datasets_from_function(lambda context: dataset))
