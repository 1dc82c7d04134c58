"""A bad picture keeps its slot, a failed disk stops the run, and any other fault is neither."""

import dataclasses
import errno
import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from dptta_jax import UserError
from dptta_jax.data import identity, loader
from dptta_jax.data.images import decode
from dptta_jax.data.loader import load_batches, read_image
from dptta_jax.errors import SourceLost
from tests.data.samples import INPUTS, domain_of, encoded, opened, write_images

NAMES = [f"{number}.png" for number in range(8)]


def real_slots(stream, inputs=INPUTS, **options):
    return [flag for _, real in load_batches(stream, inputs, **options) for flag in real.tolist()]


@pytest.mark.parametrize("gone", ["", "5.png"])
def test_a_source_or_file_that_vanishes_stops_the_stream_until_it_is_back(tmp_path, gone):
    root = write_images(tmp_path / "images", NAMES)
    stream = opened(root)[1]
    before = identity.fingerprint(stream)
    shutil.move(root / gone, tmp_path / "away")
    batches = load_batches(stream, INPUTS)
    assert not gone or next(batches)[1].all()
    with pytest.raises(SourceLost, match=r"\d.png: No such file.*Put it back"):
        next(batches)
    shutil.move(tmp_path / "away", root / gone)
    assert identity.fingerprint(opened(root)[1]) == before and real_slots(stream, start=1) == [True] * 4


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EACCES, errno.EMFILE])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_error_of_the_disk_is_no_bad_picture(tmp_path, monkeypatch, code, in_place):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if size < 0 or self.tell() > 40:  # past the header
                raise OSError(code, os.strerror(code))
            return super().read(size)

    stream, data = opened(write_images(tmp_path, "a.png"))[1], (tmp_path / "a.png").read_bytes()
    monkeypatch.setattr(decode, "_READ_WHOLE", 0 if in_place else 1000)
    for module in ("sources.disk", "images.decode"):
        monkeypatch.setattr(f"dptta_jax.data.{module}.open", lambda *_, **__: Failing(data), raising=False)
    for use in (real_slots, identity.fingerprint):
        with pytest.raises(SourceLost, match=os.strerror(code)):
            use(stream)


def test_files_that_may_not_be_read_are_refused_before_the_run(tmp_path, monkeypatch):
    (write_images(tmp_path, NAMES) / "3.png").chmod(0o200)
    monkeypatch.setattr(os, "access", lambda *_: False)  # or root could read it
    with pytest.raises(UserError, match="No permission to read 3.png in"):
        opened(tmp_path)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_cifar_file_that_is_cut_short(tmp_path, order):
    images = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), np.uint8)
    np.save(tmp_path / "labels.npy", np.arange(10))
    np.save(tmp_path / "fog.npy", np.asarray(images, order=order))
    stream = opened(tmp_path, 10)[1]
    np.testing.assert_array_equal(next(load_batches(stream, INPUTS))[0][:2], images[8:])
    os.truncate(tmp_path / "fog.npy", 5000)
    if order == "C":
        with pytest.raises(SourceLost, match="cut short"):
            real_slots(stream)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", ["PNG", "JPEG", "TIFF", "GIF", "BMP", "WEBP", "PPM", "JPEG2000", "PNG;16", "TIFF;16", "PPM;16"]
)
def test_whatever_bytes_a_file_holds_it_is_an_image_or_has_a_reason(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(decode, "MAX_BYTES", 40_000)
    rng, reasons = np.random.default_rng(0), 0
    kind, _, deep = kind.partition(";")
    clean = encoded(rng.integers(0, 256, (8, 8) if deep else (8, 8, 3), np.uint16 if deep else np.uint8), kind)
    (tmp_path / "a.png").write_bytes(clean)
    domain = domain_of(tmp_path)
    for attempt in range(60):
        data = np.frombuffer(clean, np.uint8)[: None if attempt % 4 else rng.integers(1, len(clean))].copy()
        data[rng.integers(0, min(len(data), 200), 2)] = rng.integers(0, 256, 2)
        (tmp_path / "a.png").write_bytes(data.tobytes())
        monkeypatch.setattr(decode, "_READ_WHOLE", attempt % 3 * 10_000)
        found = read_image(domain, 0, INPUTS, "model")
        reasons += isinstance(found, str)
        assert isinstance(found, str) or found.shape == INPUTS.shape
    assert reasons


def test_bad_pictures_keep_their_slots(tmp_path):
    write_images(tmp_path, "a.png")
    (tmp_path / "b.png").write_bytes(b"")
    (tmp_path / "c.png").symlink_to("nothing")
    Image.new("L", (200_000, 1)).save(tmp_path / "d.png")
    _, stream = opened(tmp_path)
    write_images(tmp_path, "nothing")  # it was not there when repeats were counted, so it is never used
    assert real_slots(stream) == [True, False, False, False]
    assert not any("unreadable (" in note for note in stream.notes)
    (tmp_path / "a.png").write_bytes(b"?"), (tmp_path / "d.png").write_bytes(b"?")
    assert "are unreadable (a.png: not an image" in opened(tmp_path)[1].notes[-1]


def test_other_faults_do_not_pass_for_a_bad_picture(tmp_path, monkeypatch):
    stream = opened(write_images(tmp_path, "a.png"))[1]
    with pytest.raises((KeyError, ValueError), match="(?i)cubic"):
        real_slots(stream, dataclasses.replace(INPUTS, interpolation="cubic", crop_fraction=0.5))
    for owner, name, error, raised in [
        (loader, "preprocess", TypeError("ours"), pytest.raises(TypeError)),
        (Image, "open", MemoryError(), pytest.raises(SourceLost, match="not enough memory to decode a.png")),
    ]:

        def fail(*_, error=error, **__):
            raise error

        monkeypatch.setattr(owner, name, fail)
        with raised:
            real_slots(stream)


@pytest.mark.parametrize(("name", "extra"), [("a.heic", "heic"), ("a.dcm", "dicom"), ("IM0001", "dicom")])
def test_a_missing_extra_is_named_before_the_run(tmp_path, monkeypatch, name, extra):
    (tmp_path / name).write_bytes(bytes(128) + b"DICM")
    monkeypatch.setattr(decode, "_MODULES", dict.fromkeys(("heic", "dicom"), "not_installed"))
    monkeypatch.setattr("dptta_jax.data.sources.listing.missing_extra", decode.missing_extra.__wrapped__)
    with pytest.raises(UserError, match=rf"pip install '.\[{extra}\]'"):
        opened(tmp_path)
