"""Images: JPEGs of 500 x 375 and about 57 kB in Lance, shuffled, to tensors of 224 x 224."""

import importlib.resources
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import torch
from lance.torch.data import SafeLanceDataset, get_safe_loader
from PIL import Image, ImageOps

import rowdeal
from benchmarks import workloads
from benchmarks.harness import Result, case, rate, scaled, side_by_side
from rowdeal.columns.images import crops
from rowdeal.torch import Loader

ROWS, DISTINCT, BATCH_SIZE, SIDE = scaled(8192, 256), 128, 64, 224
PILLOW = "Lance get_safe_loader, Pillow, 2 workers"


@workloads.stored
def photos(folder: Path) -> None:
    """Parts of scikit-learn's two sample photos (CC BY 2.0: danielbuechele and vultilion)."""
    samples = importlib.resources.files("sklearn.datasets.images")
    originals = [Image.open(str(samples / name)) for name in ("china.jpg", "flower.jpg")]
    rng, files = np.random.default_rng(0), []
    for number in range(DISTINCT):
        zoom, left, top = rng.uniform(0.8, 1.13), rng.uniform(0, 70), rng.uniform(0, 3)
        box = left, top, left + 500 * zoom, top + 375 * zoom
        photo = originals[number % 2].resize((500, 375), Image.Resampling.LANCZOS, box)
        tries = [encode(photo, quality) for quality in range(78, 99)]
        files.append(min(tries, key=lambda data: abs(len(data) - 57_000)))
    # Bytes behind the end of each JPEG keep Lance from storing the repeats once.
    images = [files[row % DISTINCT] + b"%d" % row for row in range(ROWS)]
    lance.write_dataset(pa.table({"image": images, "label": np.arange(ROWS) % 1000}), folder)


def encode(photo: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=quality)
    return file.getvalue()


def center(photo: Image.Image, label: int) -> Image.Image:
    """Pillow's quickest way: it resizes only the crop."""
    return ImageOps.fit(photo, (SIDE, SIDE), Image.Resampling.BILINEAR)


def random(photo: Image.Image, label: int) -> Image.Image:
    numbers = crops.draws(0, label)
    box = crops.random(photo.size[::-1], (0.08, 1), (3 / 4, 4 / 3), numbers)
    photo = photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
    return ImageOps.mirror(photo) if numbers[-1] % 2 else photo


class Collate:
    def __init__(self, crop: Any) -> None:
        self.crop = crop

    def __call__(self, rows: list[dict[str, Any]]) -> tuple[Any, Any]:
        photos = (Image.open(io.BytesIO(row["image"])) for row in rows)
        labels = [row["label"] for row in rows]
        images = np.stack([np.asarray(each) for each in map(self.crop, photos, labels)])
        return torch.from_numpy(images), torch.tensor(labels)


def compare(spec: Any, crop: Any) -> list[float]:
    """Images a second over an epoch after the first, by us and by Pillow in worker processes."""
    options = {"shuffle": True, "collate_fn": Collate(crop)}
    theirs = get_safe_loader(SafeLanceDataset(photos()), BATCH_SIZE, num_workers=2, **options)
    with Loader(photos(), BATCH_SIZE, columns=(spec, "label"), threads=2) as ours:
        return side_by_side(lambda: rate(ours), lambda: rate(theirs))


@case
def center_crop() -> Iterator[Result]:
    spec = rowdeal.image("image", SIDE)
    yield Result("centre crop", *compare(spec, center), PILLOW, "images/s", at_least=2)

    with rowdeal.Loader(photos(), DISTINCT, columns=(spec, "image"), shuffle=False) as loader:
        ours, files = next(iter(loader))
    resized = (Image.open(io.BytesIO(data)).resize((298, SIDE), Image.BILINEAR) for data in files)
    expected = np.stack([np.asarray(photo)[:, 37 : 37 + SIDE] for photo in resized])
    worst = ((ours - expected.astype(np.float32)) ** 2).mean((1, 2, 3)).max()
    what = "PSNR to Pillow's antialiased resize, worst image"
    yield Result(what, 10 * np.log10(255**2 / worst), 35, "the least allowed", "dB", at_least=1)


@case
def random_crop() -> Result:
    spec = rowdeal.image("image", SIDE, "random", flip=True)
    return Result("random resized crop and flip", *compare(spec, random), PILLOW, "images/s")
