"""Handwritten digits with JAX, each batch spread over all devices.

    JAX_NUM_CPU_DEVICES=2 python examples/jax_sharded.py

On several hosts, call jax.distributed.initialize() first: the batches are then global arrays.
"""

import jax
import jax.numpy as jnp
import public_data
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rowdeal
from rowdeal.jax import Loader


def logits(model, x):
    weights, bias = model
    return x / 255 @ weights + bias


@jax.jit
def train(model, x, y):
    def loss(model):
        return -(jax.nn.log_softmax(logits(model, x)) * jax.nn.one_hot(y, 10)).sum(1).mean()

    return jax.tree.map(lambda value, slope: value - 0.3 * slope, model, jax.grad(loss)(model))


@jax.jit
def count(model, x, y, real):
    return jnp.stack([((logits(model, x).argmax(1) == y) & real).sum(), real.sum()])


def main():
    print(f"Data: {public_data.DIGITS_CREDIT}.")
    images, labels = public_data.digits()
    training, held_out = rowdeal.open({"image": images, "label": labels}).split(0.9, 0.1)
    columns = rowdeal.col("image", "float32", shape=(784,)), "label"
    rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    # Devices need equal parts of every batch, so the last is dropped or padded.
    train_loader = Loader(training, 64, columns=columns, last="drop", sharding=rows)
    masked = (*columns, rowdeal.not_padding())
    test_loader = Loader(held_out, 256, columns=masked, shuffle=False, last="pad", sharding=rows)

    model = jnp.zeros((784, 10)), jnp.zeros(10)
    for epoch in range(3):
        for x, y in train_loader:
            model = jax.block_until_ready(train(model, x, y))
        right, total = sum(count(model, *batch) for batch in test_loader).tolist()
        print(f"epoch {epoch}: held-out accuracy {right / total:.1%} on {total} digits")


if __name__ == "__main__":
    main()
