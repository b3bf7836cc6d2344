"""Handwritten digits with MultiWorkerMirroredStrategy and a custom loop.

Start it once for each worker, with that worker's TF_CONFIG. On one machine:

    for index in 0 1; do
      TF_CONFIG='{"cluster": {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]},
                  "task": {"type": "worker", "index": '$index'}}' \\
        python examples/tensorflow_workers.py &
    done; wait
"""

import public_data
import tensorflow as tf

import rowdeal
from rowdeal.tensorflow import Loader


def main():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights, bias = tf.Variable(tf.zeros([784, 10])), tf.Variable(tf.zeros([10]))
        optimizer = tf.keras.optimizers.SGD(0.3)

    def logits(x):
        return x / 255 @ weights + bias

    def train(x, y):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits(x))
            loss = tf.nn.compute_average_loss(losses)
        optimizer.apply(tape.gradient(loss, [weights, bias]), [weights, bias])
        return loss

    def count(x, y):
        right = tf.math.count_nonzero(tf.argmax(logits(x), 1) == y)
        return tf.stack([right, tf.size(y, tf.int64)])

    @tf.function
    def summed(step, batch):
        return strategy.reduce("SUM", strategy.run(step, batch), axis=None)

    print(f"Data: {public_data.DIGITS_CREDIT}.")
    images, labels = public_data.digits()
    training, held_out = rowdeal.open({"image": images, "label": labels}).split(0.9, 0.1)
    columns = rowdeal.col("image", "float32", shape=(784,)), rowdeal.col("label", "int64")
    # Each replica gets batch_size rows of its own.
    train_data = Loader(training, batch_size=64, columns=columns).distribute(strategy)
    test_data = Loader(held_out, 256, columns=columns, shuffle=False).distribute(strategy)

    for epoch in range(3):
        for batch in train_data:
            summed(train, batch)
        right, total = sum(summed(count, batch) for batch in test_data).numpy()
        print(f"epoch {epoch}: held-out accuracy {right / total:.1%} on {total} digits")


if __name__ == "__main__":
    main()
