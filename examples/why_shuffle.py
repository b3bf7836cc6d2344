"""Why the shuffle matters: one model, one data set sorted by label, and four orders.

    python examples/why_shuffle.py --plot shuffle.png

Data is often stored sorted by something that the model should learn: by date, user or class.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import public_data
import pyarrow.parquet as pq

import rowdeal

BATCH, ROW_GROUP, HELD = 32, 250, 400  # the buffer and the window both hold HELD rows
COLUMNS = rowdeal.col("image", "float32"), "label", rowdeal.row_index()


def through_buffer(batches, random):
    """The shuffle of tf.data and most streaming loaders: each row replaces a random held one."""
    held, out = [], []
    for batch in batches:
        for row in zip(*batch, strict=True):
            if len(held) == HELD:
                out.append(held.pop(random.integers(HELD)))
            held.append(row)
    out += [held[index] for index in random.permutation(len(held))]
    for start in range(0, len(out), BATCH):
        yield tuple(map(np.stack, zip(*out[start : start + BATCH], strict=True)))


class Model:
    """One hidden layer, trained by plain SGD."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.first = random.normal(0, 0.05, (784, 64)).astype(np.float32)
        self.second = random.normal(0, 0.1, (64, 10)).astype(np.float32)

    def forward(self, images):
        hidden = np.maximum(images / 255 @ self.first, 0)
        return hidden, hidden @ self.second

    def learn(self, images, labels, rate=0.2):
        hidden, scores = self.forward(images)
        error = np.exp(scores - scores.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        error *= rate / BATCH
        self.first -= images.T / 255 @ (error @ self.second.T * (hidden > 0))
        self.second -= hidden.T @ error

    def accuracy(self, images, labels):
        return 100 * np.mean(self.forward(images)[1].argmax(1) == labels)


def train(source, held_out, shuffle, buffer, epochs):
    """The held-out accuracy as training goes on, and the first epoch's rows and labels."""
    model, random, curve, seen = Model(), np.random.default_rng(0), [], []
    with rowdeal.Loader(source, BATCH, columns=COLUMNS, shuffle=shuffle) as loader:
        for epoch in range(epochs):
            batches = through_buffer(loader, random) if buffer else loader
            for step, (images, labels, rows) in enumerate(batches, 1):
                model.learn(images, labels)
                if epoch == 0:
                    seen.append((rows, labels))
                if step % 5 == 0:
                    curve.append((epoch + step / len(loader), model.accuracy(*held_out)))
    return np.array(curve), *map(np.concatenate, zip(*seen, strict=True))


def plot(runs, file):
    from matplotlib.figure import Figure

    figure = Figure((9, 4.2), layout="constrained")
    panels = figure.subplots(2, len(runs), sharey="row")
    for (name, (curve, rows, labels)), above, below in zip(runs.items(), *panels, strict=True):
        above.scatter(range(len(rows)), rows, 1.5, labels, cmap="tab10", linewidths=0)
        above.set(title=name, xlabel="position in the epoch", xticks=[], yticks=[])
        below.plot(*curve.T, color="black", linewidth=1)
        below.text(
            0.97, 0.04, f"{curve[-1, 1]:.0f}%", size=14, ha="right", transform=below.transAxes
        )
        below.set(xlabel="epoch", xticks=range(round(curve[-1, 0]) + 1), ylim=(-10, 100))
        below.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_ylabel("source row, by label")
    panels[1, 0].set_ylabel("held-out accuracy, %")
    figure.savefig(file, dpi=100)


def main(epochs, file):
    print(f"Data: {public_data.DIGITS_CREDIT}.")
    images, labels = public_data.digits()
    digits = rowdeal.open({"image": images.reshape(-1, 784), "label": labels})
    training, held_out = digits.split(0.8, 0.2)  # each part is still sorted by label
    held_out = held_out.to_numpy()
    held_out = held_out["image"].astype(np.float32), held_out["label"]
    orders = {
        "unshuffled": (False, False),
        f"buffer of {HELD}": (False, True),
        f"Window({HELD})": (rowdeal.Window(HELD), False),
        "full shuffle": (True, False),
    }
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.parquet")
        pq.write_table(training.to_arrow(), path, row_group_size=ROW_GROUP)
        for name, (shuffle, buffer) in orders.items():
            runs[name] = train(path, held_out, shuffle, buffer, epochs)
            print(f"{name:16} held-out accuracy {runs[name][0][-1, 1]:5.1f}%")
    if file:
        plot(runs, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="draw the orders and the learning curves")
    options = parser.parse_args()
    main(options.epochs, options.plot)
