"""Handwritten digits with Keras's fit, stopped in the middle of an epoch and resumed.

python examples/keras_fit.py
"""

import json
import tempfile
from pathlib import Path

import keras
import public_data

import rowdeal
from rowdeal.tensorflow import Loader

COLUMNS = rowdeal.col("image", "float32", shape=(784,)), "label"
EPOCHS = 3


class SaveAndStop(keras.callbacks.Callback):
    """Stands for a job that is pre-empted in its second epoch."""

    def __init__(self, loader, folder):
        super().__init__()
        self.loader, self.folder = loader, folder

    def on_train_batch_end(self, batch, logs=None):
        if (self.loader.epoch, self.loader.step) == (1, 20):
            self.model.save(self.folder / "model.keras")
            (self.folder / "data.json").write_text(json.dumps(self.loader.state_dict()))
            self.model.stop_training = True


def fit(model, loader, *callbacks):
    print(f"training from epoch {loader.epoch}, step {loader.step}")
    model.fit(
        loader.as_dataset(),
        initial_epoch=loader.epoch,
        epochs=EPOCHS,
        callbacks=[loader.callback(), *callbacks],
        shuffle=False,  # the loader does that
        verbose=2,
    )


def main(folder):
    print(f"Data: {public_data.DIGITS_CREDIT}.")
    images, labels = public_data.digits()
    training, held_out = rowdeal.open({"image": images, "label": labels}).split(0.9, 0.1)

    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input([784]), layers.Rescaling(1 / 255), layers.Dense(64, "relu"), layers.Dense(10)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.005), loss, metrics=["accuracy"])
    loader = Loader(training, batch_size=64, columns=COLUMNS)
    fit(model, loader, SaveAndStop(loader, folder))

    model = keras.saving.load_model(folder / "model.keras")
    loader = Loader(training, batch_size=64, columns=COLUMNS)
    loader.load_state_dict(json.loads((folder / "data.json").read_text()))
    fit(model, loader)

    test = Loader(held_out, batch_size=256, columns=COLUMNS, shuffle=False)
    _, accuracy = model.evaluate(test.as_dataset(), verbose=0)
    print(f"held-out accuracy {accuracy:.1%} on {len(held_out)} digits")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
