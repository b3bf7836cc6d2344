"""Handwritten digits with Lightning, on two processes that it starts itself.

    python examples/lightning_ddp.py

The trainer gets the loaders themselves, with no DataLoader around them. Its checkpoints hold the
training loader's position, so fit(..., ckpt_path=...) continues at the next row.
"""

import lightning
import public_data
import torch
from torch import nn

import rowdeal
from rowdeal.torch import Loader


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.layers(x / 255), y)

    def validation_step(self, batch):
        x, y = batch
        accuracy = (self.layers(x / 255).argmax(1) == y).float().mean()
        self.log("accuracy", accuracy, batch_size=len(y), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.005)


def main():
    lightning.seed_everything(0)
    images, labels = public_data.digits()
    training, held_out = rowdeal.open({"image": images, "label": labels}).split(0.9, 0.1)
    columns = rowdeal.col("image", "float32", shape=(784,)), "label"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(
        Digits(),
        Loader(training, batch_size=32, columns=columns),
        Loader(held_out, batch_size=64, columns=columns, shuffle=False),
    )
    trainer.print(f"Data: {public_data.DIGITS_CREDIT}.")
    trainer.print(f"held-out accuracy {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
