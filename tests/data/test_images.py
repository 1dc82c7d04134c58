"""Files as people save them give the same pixels as clean ones."""

import io
import struct
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dptta_jax.data.images import jpeg
from dptta_jax.data.images.preprocess import preprocess
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.loader import load_batches, read_image
from dptta_jax.data.order import arrange
from dptta_jax.data.visits import choose_visits, open_catalog
from dptta_jax.inputs import InputSpec
from tests.data.samples import INPUTS, domain_of, encoded
from tests.helpers import random_images, write_class_folders

COLOUR = Image.fromarray(random_images(1)[0])
GREY = COLOUR.convert("L")
ROTATED = Image.Exif()
ROTATED[0x0112] = 6


@pytest.mark.parametrize(
    ("name", "image", "options", "clean", "tolerance"),
    [
        *[(f"a.{kind}", COLOUR, {}, COLOUR, 0) for kind in ("PNG", "bmp", "tif", "gif", "ppm", "jp2")],
        ("a.webp", COLOUR, {"lossless": True}, COLOUR, 0),
        ("a.JPEG", COLOUR, {"quality": 100, "subsampling": 0}, COLOUR, 3),
        ("cmyk.jpg", COLOUR.convert("CMYK"), {"quality": 100, "subsampling": 0}, COLOUR, 3),
        ("grey.png", GREY, {}, GREY.convert("RGB"), 0),
        ("grey alpha.png", GREY.convert("LA"), {}, GREY.convert("RGB"), 0),
        ("palette.png", COLOUR.quantize(16), {}, COLOUR, 0),
        ("älpha 图.png", COLOUR.convert("RGBA"), {}, COLOUR, 0),
        ("clear.png", Image.new("RGBA", (16, 16), (9, 9, 9, 0)), {}, Image.new("RGB", (16, 16), "white"), 0),
        *[
            (f"16.{kind}", Image.fromarray(np.uint16(GREY) * 257), {}, GREY.convert("RGB"), 0)
            for kind in ("png", "tif")
        ],
        ("turned.png", COLOUR.rotate(90), {"exif": ROTATED}, COLOUR, 0),
        ("turned.jpg", COLOUR.rotate(90), {"exif": ROTATED, "quality": 100, "subsampling": 0}, COLOUR, 3),
        ("turned.tif", COLOUR.rotate(90), {"exif": ROTATED}, COLOUR, 0),
        *[(name, COLOUR, {"format": "PNG"}, COLOUR, 0) for name in ("wrong.jpg", "wrong.dat", "no_extension")],
    ],
)
def test_any_way_of_saving_gives_the_same_pixels(tmp_path, name, image, options, clean, tolerance):
    image.save(tmp_path / name, **options)
    assert np.abs(np.int16(read_image(domain_of(tmp_path), 0, INPUTS, "model")) - clean).max() <= tolerance


def test_a_phones_heic_is_read(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(GREY.convert("RGB")).save(tmp_path / "a.HEIC", quality=-1)
    assert np.abs(np.int16(read_image(domain_of(tmp_path), 0, INPUTS, "model")) - GREY.convert("RGB")).max() <= 3


def test_junk_and_loops_are_left_out(tmp_path):
    for name in ("a.png", "._a.png", "__MACOSX/a.png", "@eaDir/a.png", ".ipynb_checkpoints/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        COLOUR.save(tmp_path / name)
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "notes.txt"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert domain_of(tmp_path).files == ["a.png"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as the commands set it
    COLOUR.save(tmp_path / "a.png")
    data = bytearray((tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 15_800, 15_800)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    assert "128,000,000" in read_image(domain_of(tmp_path), 0, INPUTS, "model")


def test_large_images_take_turns_and_small_ones_do_not(monkeypatch):
    module, inside, counts = sys.modules[preprocess.__module__], [], []
    together = threading.Barrier(2, timeout=30)

    def displayed(image, _):
        inside.append(image)
        together.wait() if image.width == 16 else time.sleep(0.02)
        counts.append(len(inside))
        return inside.pop()

    monkeypatch.setattr(module, "as_displayed", displayed)
    monkeypatch.setattr(module, "_budget", module._MemoryBudget(5000))
    for side, most in ((16, 2), (24, 1), (100, 1)):
        counts.clear()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(preprocess, [Image.new("RGB", (side, side))] * 4, [INPUTS] * 4))
        assert max(counts) == most


def test_resizes_the_short_side_and_crops_the_centre_as_timm_does():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8))
    inputs = InputSpec(224, 224, (0.5,) * 3, (0.5,) * 3, "bicubic", 0.9)
    expected = np.asarray(image.resize((372, 248), Image.Resampling.BICUBIC))[12:236, 74:298]
    np.testing.assert_array_equal(preprocess(image, inputs), expected)
    np.testing.assert_array_equal(preprocess(image, inputs, "native"), np.asarray(image)[38:262, 114:338])


def test_the_loader_decodes_only_what_is_needed_and_only_a_little_ahead(tmp_path, monkeypatch):
    visits = choose_visits(
        open_catalog(str(write_class_folders(tmp_path, 64)), ClassIndex(4, None)), "all", 5, rounds=50
    )
    decoded = []
    monkeypatch.setattr("dptta_jax.data.loader.preprocess", lambda *given: decoded.append(1) or preprocess(*given))
    batches = load_batches(arrange(visits, 64), INPUTS, start=3, needed=np.arange(64) < 16)
    images, real = next(batches)
    batches.close()
    assert real.tolist() == [True] * 16 + [False] * 48 and not images[16:].any()
    assert len(decoded) <= 3 * 16


@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"quality": 85}, {"progressive": True}])
def test_the_fast_extra_decodes_a_jpeg_as_pillow_does(options):
    pytest.importorskip("simplejpeg")
    data = encoded(np.random.default_rng(0).integers(0, 256, (37, 51, 3), np.uint8), "JPEG", **options)
    np.testing.assert_array_equal(jpeg.plain_jpeg(data), Image.open(io.BytesIO(data)))
    assert jpeg.plain_jpeg(data[:-40]) is None
