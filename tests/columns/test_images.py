import io
import json
import pickle
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowdeal
from column_data import batches, load
from rowdeal import DataError, image
from rowdeal.columns.images import crops

pytest.importorskip("simplejpeg")
Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")
FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}


def picture(width=64, height=48, seed=0):
    """Smooth colours with no symmetry."""
    spots = np.random.default_rng(seed).integers(256, size=(6, 7, 3), dtype=np.uint8)
    return Image.fromarray(spots).resize((width, height), Image.BICUBIC)


def encode(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def pillow(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def resize_and_crop(picture, short, side, interpolation):
    """What torchvision's Resize and CenterCrop do to a Pillow image."""
    width, height = (int(short * length / min(picture.size)) for length in picture.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    resized = picture.resize((width, height), FILTERS[interpolation])
    return resized.crop((left, top, left + side, top + side))


def psnr(actual, expected):
    error = np.mean((np.asarray(expected, float) - actual) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


def equal(actual, expected):
    np.testing.assert_array_equal(actual, np.asarray(expected), strict=True)


FILES = [encode(picture(seed=i), ("JPEG", "PNG", "WEBP")[i % 3]) for i in range(6)]
PIXELS = np.stack([pillow(data) for data in FILES])


@pytest.mark.parametrize(
    ("side", "resize", "interpolation"),
    [(224, 256, "bilinear"), (224, None, "bicubic"), (64, None, "bilinear"), (32, 40, "bicubic")],
)
def test_photos_match_pillows_antialiased_resize(shared_data, side, resize, interpolation):
    files = [path.read_bytes() for path in sorted((shared_data / "photos").glob("*.jpg"))]
    batch = load(files, image("x", side, resize=resize, interpolation=interpolation))
    assert (batch.shape, batch.dtype) == ((9, side, side, 3), np.uint8)
    assert batch.flags.writeable and batch.flags.c_contiguous
    for actual, data in zip(batch, files, strict=True):
        assert psnr(actual, resize_and_crop(pillow(data), resize or side, side, interpolation)) > 40


sides = st.integers(1, 90)


@given(sides, sides, sides, sides, st.booleans(), st.data())
def test_any_box_of_noise_resizes_as_in_pillow(width, height, columns, rows, cubic, data):
    from rowdeal.columns.images import kernels

    # Away from 0 and 255, because Pillow also clips between its two passes.
    memory = np.random.default_rng(0).integers(64, 192, 3 * width * height + kernels.BLOCK, "u1")
    pixels = memory[: -kernels.BLOCK].reshape(height, width, 3)
    left, top = data.draw(st.integers(0, width - 1)), data.draw(st.integers(0, height - 1))
    box = left + 0.25, top + 0.0, data.draw(st.integers(left + 1, width)) + 0.0, height - 0.5
    filter = FILTERS["bicubic" if cubic else "bilinear"]
    expected = np.asarray(Image.fromarray(pixels).resize((columns, rows), filter, box), int)
    out = np.full((3, rows, columns, 3), 7, np.uint8)
    for flip in (False, True):
        kernels.resize(pixels, box, cubic, flip, out[1])
        assert np.abs(out[1] - (expected[:, ::-1] if flip else expected)).max() <= 1
    assert (out[::2] == 7).all()


def test_sharp_edges_clip_instead_of_wrapping_round():
    board = Image.fromarray((np.indices((8, 8)).sum(0) // 3 % 2 * 255).astype(np.uint8))
    (actual,) = load([encode(board)], image("x", 50, interpolation="bicubic"))
    assert psnr(actual, board.convert("RGB").resize((50, 50), Image.BICUBIC)) > 30


def test_oblong_sizes_cover_or_stretch_and_slivers_work():
    wide = picture(120, 40)
    (covered,) = load([encode(wide)], image("x", (40, 60)))
    equal(covered, wide.crop((30, 0, 90, 40)))
    (stretched,) = load([encode(wide)], image("x", (30, 20), crop=None))
    assert psnr(stretched, wide.resize((20, 30), Image.BILINEAR)) > 50
    shapes = [(1, 1), (1, 5000), (5000, 1), (17, 900)]
    files = [
        encode(Image.new("L", shape, 90), kind) for shape in shapes for kind in ("PNG", "JPEG")
    ]
    for crop in ("center", "random", None):
        for size in (1, 9):
            assert np.unique(load(files, image("x", size, crop))).tolist() == [90]


def test_every_colour_mode_arrives_as_rgb():
    colour = picture()
    clear = colour.copy()
    clear.putalpha(picture(seed=1).convert("L"))
    files = [
        encode(colour, "JPEG", progressive=True),
        encode(colour, "JPEG", subsampling=0, keep_rgb=True),
        *(encode(colour.convert(mode), "JPEG") for mode in ("L", "CMYK")),
        *(encode(colour.convert(mode)) for mode in ("1", "L", "P")),
        *(encode(clear.convert(mode)) for mode in ("LA", "RGBA")),
        encode(clear, "WEBP", lossless=True),
        encode(colour, "WEBP", save_all=True, append_images=[picture(seed=2)]),
        *(encode(colour, kind) for kind in ("GIF", "BMP")),
    ]
    equal(load(files, image("x")), np.stack([pillow(data) for data in files]))

    grey = np.asarray(colour.convert("L"))
    (deep,) = load([encode(Image.fromarray(grey.astype(np.uint16) * 257))], image("x"))
    equal(deep, np.stack([grey] * 3, 2))

    (laid,) = load([encode(clear)], image("x", background=(255, 0, 255)))
    alpha = np.asarray(clear)[..., 3:] / 255
    assert psnr(laid, np.asarray(colour) * alpha + (1 - alpha) * [255, 0, 255]) > 50


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied_before_the_crop(kind):
    files, stored = [], picture(209, 137)
    for orientation in range(10):  # 0 and 9 mean nothing
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[0x010F], exif[0x0112] = "a camera", orientation
        files.append(encode(stored, kind, exif=exif))
    for chosen in (files[:5] + files[9:], files[5:9]):
        equal(load(chosen, image("x")), np.stack([pillow(data) for data in chosen]))
    for side in (8, 16, 100):  # JPEGs are decoded at an eighth, a quarter and in full
        for actual, data in zip(load(files, image("x", side)), files, strict=True):
            assert psnr(actual, resize_and_crop(pillow(data), side, side, "bilinear")) > 42


def test_random_crops_and_flips_depend_on_seed_epoch_and_row_alone():
    table = pa.table({"x": [FILES[0]] * 24})
    views = [image("x", 8, "random", True, seed=seed) for seed in (0, 1)]

    def by_row(epoch=0, batch_size=24, **options):
        columns = rowdeal.row_index(), *views
        with rowdeal.Loader(table, batch_size, columns=columns, **options) as loader:
            loader.set_epoch(epoch)
            found = {row: pair for batch in loader for row, *pair in zip(*batch, strict=True)}
        return {row: tuple(view.tobytes() for view in pair) for row, pair in found.items()}

    first = by_row()
    assert by_row(batch_size=5, shuffle=False, threads=1) == first
    assert by_row(batch_size=4, rank=1, world_size=2).items() < first.items()
    runs = first, by_row(epoch=1), by_row(seed=1)
    assert len({view for run in runs for pair in run.values() for view in pair}) == 3 * 24 * 2


def test_crops_and_flips_are_pinned():
    """Saved states replay these."""
    y, x = np.indices((200, 250), np.uint8)
    ramp = encode(Image.fromarray(np.stack([x, y, 0 * x], 2)))
    batch = load([ramp] * 4, image("x", 250, "random", flip=True))
    corners = [[*each[0, 0, :2], *each[-1, -1, :2]] for each in batch]
    assert np.array(corners).tolist() == [
        [25, 18, 201, 193],
        [226, 37, 40, 183],
        [2, 19, 228, 195],
        [152, 3, 90, 68],
    ]


def test_random_boxes_have_the_usual_areas_ratios_and_places():
    numbers = [crops.draws(1, row) for row in range(3000)]
    boxes = [crops.random((900, 900), (0.08, 0.7), (3 / 4, 4 / 3), each) for each in numbers]
    left, top, right, bottom = np.array(boxes).T
    assert min(left) == min(top) == 0 and max(right) == max(bottom) == 900
    wide, tall = right - left, bottom - top
    shares = [
        (wide * tall / 900**2 - 0.08) / 0.62,
        np.log(wide / tall / 0.75) / np.log(16 / 9),
        left / (900 - wide),
        top / (900 - tall),
    ]
    for share in shares:
        assert np.abs(np.sort(share) - np.linspace(0, 1, 3000)).max() < 0.04
    assert np.abs(np.corrcoef(shares) - np.eye(4)).max() < 0.07
    assert crops.random((30, 900), (0.5, 1), (3 / 4, 4 / 3), numbers[0]) == (430, 0, 470, 30)


@pytest.mark.parametrize("size", [None, (48, 64)])
def test_half_of_the_images_are_mirrored(size):
    batch = load([FILES[1]] * 200, image("x", size, flip=True))
    same, mirrored = ((batch == each).all((1, 2, 3)) for each in (PIXELS[1], PIXELS[1, :, ::-1]))
    assert (same ^ mirrored).all() and 75 < mirrored.sum() < 125


@pytest.fixture
def folder(tmp_path):
    """FILES, in a folder for each class."""
    names = [f"{'cats' if i < 3 else 'dogs é'}/{i}.jpg" for i in range(6)]
    for name, data in zip(names, FILES, strict=True):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).write_bytes(data)
    return tmp_path / "images", names


def test_images_come_from_bytes_paths_structs_and_folders(folder, monkeypatch):
    root, names = folder
    both = [{"bytes": FILES[i] if i % 2 else None, "path": names[i]} for i in range(6)]
    for values, options in [
        (pa.array(FILES, pa.large_binary()), {}),
        (pa.array(FILES).dictionary_encode(), {}),
        (names, {"root": root}),
        (names, {"root": root.as_uri()}),
        ([str(root / name) for name in names], {}),
        ([str(root / name) for name in names], {"root": root}),
        (both, {"root": root}),
        ([{"bytes": data, "path": None} for data in FILES], {}),
        ([{"bytes": None, "path": name} for name in names], {"root": root}),
    ]:
        equal(load(values, pickle.loads(pickle.dumps(image("x", **options)))), PIXELS)
    equal(load([{"photo": each} for each in both], image("x.photo", root=root)), PIXELS)
    monkeypatch.chdir(root)
    equal(load(names, image("x")), PIXELS)

    files = rowdeal.open(root, format="files")
    columns = image("bytes"), rowdeal.category("folder", files.vocabulary("folder"))
    [(pixels, labels)] = batches(files, columns)
    equal(pixels, PIXELS)
    assert labels.tolist() == [0, 0, 0, 1, 1, 1]


def test_lance_blobs_are_shuffled_and_resumed(tmp_path):
    lance = pytest.importorskip("lance")
    lance.write_dataset(pa.table({"plain": FILES, "blob": lance.blob_array(FILES)}), tmp_path)
    columns = image("plain"), image("blob"), image("blob", 9, "random", True), rowdeal.row_index()
    first, second = (rowdeal.Loader(tmp_path, 2, columns=columns) for _ in range(2))
    list(first.steps(4))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for (plain, blob, crop, rows), again in zip(first.steps(4), second.steps(4), strict=True):
        equal(plain, PIXELS[rows])
        equal(blob, PIXELS[rows])
        equal(crop, again[2])


@pytest.mark.slow
def test_paths_under_a_url_are_read_and_a_refusal_is_never_blanked(folder):
    pytest.importorskip("moto")
    from s3_server import SECRET, S3Server

    root, names = folder
    with S3Server() as server:
        url = server.upload(root, "images")
        spec = image("x", root=url, storage_options=server.options)
        server.fail_next = 1
        equal(load([f"{url}/{names[0]}", *names[1:]], spec), PIXELS)
        assert SECRET not in repr(spec)
        for path in ("../other.jpg", f"s3://{server.bucket}/other.jpg", "/other.jpg"):
            with pytest.raises(DataError, match="does not lie under s3://"):
                load([path], spec)
        with pytest.raises(DataError, match=r"is a URL.*root"):
            load([f"{server.endpoint}/{server.bucket}/images/{names[0]}"], image("x"))
        wrong = server.options | {"key": "another"}
        with pytest.raises(DataError, match="credentials") as caught:
            load(names, image("x", 8, root=url, storage_options=wrong, on_error="zeros"))
        assert SECRET not in str(caught.value)


def test_a_missing_file_or_one_outside_the_root_is_an_error_even_with_zeros(folder):
    root, names = folder
    spec = image("x", 8, root=root / "cats", on_error="zeros")
    for path, message in [
        ("9.jpg", r"there is no file .*cats/9\.jpg"),
        (f"../{names[4]}", "does not lie under"),
        (str(root / names[4]), "does not lie under"),
    ]:
        with pytest.raises(DataError, match=rf"row 1\b.*'x'.*{message}"):
            load(["0.jpg", path], spec)


def with_size(data, width, height):
    """The file with a header that claims another size."""
    if data.startswith(b"\xff\xd8"):
        at = data.index(b"\xff\xc0") + 5
        return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = {
    "null": (None, "is null"),
    "empty": (b"", "it has 0 bytes"),
    "text": (b"<html>404</html>", "no JPEG, PNG"),
    "cut JPEG": (FILES[0][:-200], "is damaged"),
    "JPEG with a hole": (FILES[0][:-300] + FILES[0][-20:], "is damaged"),
    "cut PNG": (FILES[1][:-900], "is damaged"),
    "cut WebP": (FILES[2][:-100], "is damaged"),
    "vast JPEG": (with_size(FILES[0], 60_000, 50_000), "60000 x 50000 .* limit of 134,217,728"),
    "large PNG": (with_size(FILES[1], 12_000, 12_000), "limit of 134,217,728"),
    "vast PNG": (with_size(FILES[1], 10**6, 10**6), "limit of 134,217,728"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_names_its_row_or_is_blanked_and_counted(case, caplog):
    data, message = BAD[case]
    table = pa.table({"x": [*FILES[:4], data, FILES[5]], "row": range(6)})
    with pytest.raises(DataError, match=rf"row 4\b.*column 'x' .*{message}.*on_error"):
        batches(table, image("x", 8), 2, shuffle=True)
    assert len(batches(rowdeal.open(table).filter(pc.field("row") != 4), image("x", 8))[0]) == 5
    for size in (None, (48, 64)):
        columns = image("x", size, on_error="zeros")
        with rowdeal.Loader(table.slice(4), 2, columns=columns, shuffle=False) as loader:
            (batch,) = loader
            assert loader.stats()["bad_images"] >= 1
        equal(batch, np.stack([0 * PIXELS[5], PIXELS[5]]))
    assert caplog.text.count("delivered black") == 2


def test_a_bad_file_is_named(folder):
    root, names = folder
    (root / names[4]).write_bytes(b"no image")
    with pytest.raises(DataError, match=names[4]):
        load(names, image("x", 8, root=root))
    with pytest.raises(DataError, match=names[4]):
        batches(rowdeal.open(root, format="files"), image("bytes", 8))


def test_harmless_oddities_of_a_jpeg_are_passed_over():
    data, at = FILES[0], FILES[0].index(b"\xff\xdb")
    odd = [
        data + b"trailing",
        data[:at] + b"junk" + data[at:],
        data[:-2] + bytes(40) + data[-2:],
        data[:2] + b"\xff\xe1\0\x0cExif\0\0II*\0" + data[2:],
    ]
    equal(load(odd, image("x")), PIXELS[[0] * 4])


@pytest.mark.filterwarnings("ignore")
def test_random_damage_gives_an_image_or_a_blank():
    rng = np.random.default_rng(0)
    files = []
    for data in FILES * 60:
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        files.append(damaged.tobytes())
    batch = load([*files, FILES[0]], image("x", (48, 64), on_error="zeros"))
    assert 0 < batch.any((1, 2, 3)).sum() < len(files)
    equal(batch[-1], PIXELS[0])


def test_without_a_size_the_images_of_a_batch_must_agree():
    files = [FILES[0], encode(picture(5, 6))]
    with pytest.raises(DataError, match=r"row 1\b.* 5 x 6 pixels.* 64 x 48.* a size"):
        load(files, image("x"))
    shapes = [batch.shape for batch in batches({"x": files}, image("x"), 1)]
    assert shapes == [(1, 48, 64, 3), (1, 6, 5, 3)]
    with pytest.raises(DataError, match="a size"):
        load([b"no image"], image("x", on_error="zeros"))


@pytest.mark.parametrize("values", [[1], [[b"a"]], [{"a": b"a"}], [{"bytes": "a"}]])
def test_a_column_of_another_type_is_refused(values):
    with pytest.raises(DataError, match="reads bytes, paths"):
        load(values, image("x"))


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (0, 2.5, (1, 2, 3), 10**6)),
        *({"scale": scale} for scale in (0.5, (0, 1), (0.5, 2), (1, 0.5))),
        {"crop": "centre"},
        {"crop": "random", "size": None},
        {"resize": 7},
        {"resize": 9, "crop": "random"},
        {"ratio": (1, float("nan"))},
        {"flip": 0.5},
        {"on_error": "skip"},
        {"interpolation": "nearest"},
        {"background": "white"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        image("x", **{"size": 8} | options)
