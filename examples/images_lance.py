"""A small convolutional network, trained on encoded images in a Lance data set.

    python examples/images_lance.py

The images are digits, as JPEGs and PNGs of several sizes. The loader decodes and resizes them on
its threads, with another random crop in each epoch.
"""

import argparse
import io
import tempfile

import lance
import public_data
import pyarrow as pa
import torch
from PIL import Image
from torch import nn

import rowdeal
from rowdeal.torch import Loader

SIZE = 28


def write_images(uri):
    images, labels = public_data.digits()
    files = []
    for row, pixels in enumerate(images):
        side, file = 40 + row % 25, io.BytesIO()
        Image.fromarray(pixels).resize((side, side)).save(file, "JPEG" if row % 10 else "PNG")
        files.append(file.getvalue())
    lance.write_dataset(pa.table({"image": files, "label": labels}), uri)


def floats(images):
    """From (batch, height, width, 3) bytes to what a convolution takes."""
    return images.permute(0, 3, 1, 2) / 255


def main(uri, epochs):
    print(f"Data: {public_data.DIGITS_CREDIT}.")
    write_images(uri)
    training, held_out = rowdeal.open(uri).split(0.9, 0.1)
    augmented = rowdeal.image("image", SIZE, crop="random", scale=(0.8, 1.0))
    train_loader = Loader(training, 64, columns=(augmented, "label"))
    test_loader = Loader(held_out, 256, columns=(rowdeal.image("image", SIZE), "label"))

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 6 * 6, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for epoch in range(epochs):
        for images, labels in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(floats(images)), labels).backward()
            optimizer.step()
        with torch.no_grad():
            right = sum((model(floats(x)).argmax(1) == y).sum().item() for x, y in test_loader)
        print(f"epoch {epoch}: held-out accuracy {right / len(held_out):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=4)
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/digits.lance", parser.parse_args().epochs)
