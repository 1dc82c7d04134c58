"""More than 8 bits a channel give the picture that 8 do, from what the one file declares or from `white_level`."""

import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from dptta_jax.data.images.preprocess import preprocess
from dptta_jax.data.loader import read_image
from tests.data.samples import INPUTS, encoded, opened

CASES = Path(__file__).parent / "cases"
GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOUR = np.stack([GREY, GREY.T, 255 - GREY], -1)
TWELVE, SIXTEEN = np.rint(GREY * (4095 / 255)).astype(np.uint16), GREY * np.uint16(257)
TWELVE_COLOUR = np.rint(COLOUR * (4095 / 255)).astype(np.uint16)


def png(pixels, **chunks):
    """Pillow writes neither 16-bit colour nor sBIT."""
    header = struct.pack(">IIBBBBB", 16, 16, 16, {1: 0, 2: 4, 3: 2, 4: 6}[np.atleast_3d(pixels).shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = [name.encode() + data for name, data in {"IHDR": header, **chunks, "IDAT": rows, "IEND": b""}.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts
    )


def white_is_zero(pixels):
    photometric = struct.pack("<HHI", 262, 3, 1)
    return encoded(pixels, "TIFF").replace(photometric + b"\1", photometric + b"\0")


def dicom(pixels, bits=12, photometric="MONOCHROME2", syntax=None, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.set_pixel_data(pixels, photometric, bits)
    data.update(tags)
    if syntax:
        data.compress(syntax)
    data.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def lookup_table(entries=SIXTEEN, start=100, bits=16, packed=False):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [entries.size, start, bits])
    table.add_new("LUTData", *(("OW", entries.tobytes()) if packed else ("US", entries.ravel().tolist())))
    return [table]


def items(**tags):
    (item := pydicom.Dataset()).update(tags)
    return [item]


def rewritten(data, drop=(), **tags):
    data = pydicom.dcmread(io.BytesIO(data))
    for name in drop:
        delattr(data, name)
    data.update(tags)
    data.save_as(file := io.BytesIO())
    return file.getvalue()


def float_dicom(pixels, **tags):
    whole = ("PixelData", "BitsStored", "HighBit", "PixelRepresentation")
    return rewritten(dicom(TWELVE), whole, BitsAllocated=32, FloatPixelData=np.float32(pixels).tobytes(), **tags)


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


RAMP = np.rint(np.arange(4096) * (255 / 4095)).astype(np.uint8)
RESCALE = {"PixelValueTransformationSequence": items(RescaleSlope=2, RescaleIntercept=-1000)}
WINDOW = {"FrameVOILUTSequence": items(WindowCenter=255.5, WindowWidth=511)}
OPAQUE = np.full_like(TWELVE, 65535)


def read(folder, data, name="a.png", **options):
    (folder / name).write_bytes(data)
    _, stream = opened(folder, **options)
    return read_image(stream.visits[0].domain, 0, INPUTS, "model"), stream.notes


def assert_shows(pixels, expected=GREY):
    assert not isinstance(pixels, str), pixels
    assert np.abs(np.int16(pixels) - expected.reshape(16, 16, -1)).max() <= 1


DECLARED = {
    "16 bits": png(SIXTEEN),
    "int32": encoded(GREY.astype(np.int32), "TIFF"),
    "float": encoded(GREY / np.float32(255), "TIFF"),
    "white is zero": white_is_zero(65535 - SIXTEEN),
    "8 bits, white is zero": white_is_zero(255 - GREY),
    "largest value": encoded(TWELVE, "TIFF", tiffinfo={281: 4095}),
    "sBIT": png(TWELVE, sBIT=b"\x0c"),
    "sBIT, stretched": png(TWELVE << 4, sBIT=b"\x0c"),
    "PGM": b"P5 16 16 1023\n" + np.rint(GREY * (1023 / 255)).astype(">u2").tobytes(),
    "JPEG 2000": encoded(SIXTEEN, "JPEG2000"),
    "DICOM": dicom(TWELVE),
    "DICOM, frames": dicom(np.stack([TWELVE, TWELVE.T])),
    "DICOM, packed": dicom(TWELVE, syntax=pydicom.uid.RLELossless),
    "DICOM, inverted": dicom(4095 - TWELVE, photometric="MONOCHROME1"),
    "DICOM, table": dicom(GREY + np.uint16(100), VOILUTSequence=lookup_table()),
    "DICOM, 8-bit table": dicom(TWELVE, VOILUTSequence=lookup_table(RAMP, 0, 8)),
    "DICOM, packed table": dicom(TWELVE, VOILUTSequence=lookup_table(RAMP, 0, 8, packed=True)),
    "DICOM, table from below 0": dicom(
        GREY * np.uint16(1), RescaleSlope=1, RescaleIntercept=-9, VOILUTSequence=lookup_table(start=65527, packed=True)
    ),
    "DICOM, table of the modality": dicom(
        TWELVE, ModalityLUTSequence=lookup_table(RAMP, 0, 12), WindowCenter=128, WindowWidth=256
    ),
    "DICOM, enhanced": dicom(GREY + np.uint16(500), SharedFunctionalGroupsSequence=items(**RESCALE, **WINDOW)),
    "DICOM, enhanced by frame": dicom(
        np.stack([GREY, GREY.T]) + np.uint16(500),
        SharedFunctionalGroupsSequence=items(**RESCALE),
        PerFrameFunctionalGroupsSequence=items(**WINDOW) + items(),
    ),
    "DICOM, inverse": dicom(4095 - TWELVE, PresentationLUTShape="INVERSE"),
    "DICOM, inverse said twice": dicom(4095 - TWELVE, photometric="MONOCHROME1", PresentationLUTShape="INVERSE"),
    "DICOM, empty tags": dicom(TWELVE, RescaleSlope=None, RescaleIntercept=None, WindowCenter=2048, WindowWidth=4096),
    "DICOM, second window": dicom(TWELVE, 16, WindowCenter=[0, 2048], WindowWidth=[0, 4096]),
    "DICOM, decimal comma": dicom(TWELVE, 16, WindowCenter=2048, WindowWidth="4096.0").replace(b"4096.0", b"4096,0"),
    "DICOM, window of NaN": dicom(TWELVE, WindowCenter=9, WindowWidth="1.5e3").replace(b"1.5e3", b"NaN  "),
    "DICOM, floats": float_dicom(GREY / 255),
    "DICOM, floats in a window": float_dicom(GREY / 255 - 3, WindowCenter=-2.5, WindowWidth=1),
    "TIFF, doubles": tiff(GREY / 255),
    "TIFF, 10 bits": encoded(TWELVE >> 2, "TIFF", tiffinfo={281: 1023}),
    "TIFF, turned": tiff(np.rot90(SIXTEEN), extratags=[(274, "H", 1, 6)]),
    "TIFF, with alpha": tiff(np.dstack([SIXTEEN, OPAQUE]), photometric="minisblack", extrasamples=["unassalpha"]),
    "PGM as text": b"P2 16 16 4095\n# values\n" + " ".join(map(str, TWELVE.flat)).encode(),
    "JPEG 2000, 12 bits": imagecodecs.jpeg2k_encode(TWELVE, bitspersample=12),
    "DICOM, window": dicom(
        GREY * np.int16(2) - 90,
        16,
        RescaleSlope=2,
        RescaleIntercept=-820,
        WindowCenter=[-490, 0],
        WindowWidth=[1021, 9],
    ),
}


@pytest.mark.parametrize("white_level", [None, 4095])
@pytest.mark.parametrize("kind", DECLARED)
def test_what_a_file_declares_is_believed(tmp_path, kind, white_level):
    pixels, notes = read(tmp_path, DECLARED[kind], "no_extension", white_level=white_level)
    assert_shows(pixels)
    assert not notes


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(TWELVE), GREY),
        (png(TWELVE_COLOUR), COLOUR),
        (encoded(TWELVE, "TIFF", compression="tiff_lzw"), GREY),
        (encoded(TWELVE, "JPEG2000"), GREY),
        (b"P5 16 16 65535\n" + TWELVE.astype(">u2").tobytes(), GREY),
        (white_is_zero(4095 - TWELVE), GREY),
        (dicom(TWELVE, 16), GREY),
        (png(np.dstack([TWELVE, OPAQUE])), GREY),
        (png(np.dstack([TWELVE_COLOUR, OPAQUE])), COLOUR),
        (b"P6 16 16 65535\n" + TWELVE_COLOUR.astype(">u2").tobytes(), COLOUR),
        (imagecodecs.jpeg2k_encode(TWELVE_COLOUR), COLOUR),
        (tiff(np.moveaxis(TWELVE_COLOUR, 2, 0), photometric="rgb", planarconfig="separate", compression="lzw"), COLOUR),
        (tiff(TWELVE_COLOUR, photometric="minisblack", planarconfig="contig", byteorder=">"), COLOUR),
    ],
    ids=lambda value: "",
)
def test_12_bits_in_16_get_a_note_until_the_white_level_is_given(tmp_path, data, expected):
    assert "data.white_level" in read(tmp_path, data)[1][0]
    pixels, notes = read(tmp_path, data, white_level=4095)
    assert_shows(pixels, expected)
    assert not notes


def test_colour_dicom_and_dicom_with_no_picture(tmp_path):
    assert_shows(read(tmp_path, dicom(COLOUR, 8, "RGB"), "a.dcm")[0], COLOUR)
    assert isinstance(read(tmp_path, dicom(TWELVE)[:-100], "a.dcm")[0], str)


@pytest.mark.parametrize("case", [folder.name for folder in sorted(CASES.iterdir())])
def test_the_files_of_a_case_show_one_picture(case, caplog):
    stream = opened(CASES / case, white_level=4095 if "signed" in case else None)[1]
    domain = stream.visits[0].domain
    assert len(domain.files) == len(list((CASES / case).iterdir())) and not stream.notes
    first, *others = (read_image(domain, index, INPUTS, "native") for index in range(len(domain.files)))
    refusals = {"thirteen_bands.tif": "13 bands", "twelve_bit_jpeg.dcm": "pip install 'pylibjpeg"}
    for name, pixels in zip(domain.files[1:], others, strict=True):
        if name in refusals:
            assert refusals[name] in pixels
        else:
            assert_shows(pixels, first)
    assert not caplog.records


def test_a_long_dicom_file_is_read_only_as_far_as_its_first_frame(tmp_path, monkeypatch):
    monkeypatch.setattr("dptta_jax.data.images.dicom._READ_WHOLE", 0)
    monkeypatch.setattr("dptta_jax.data.images.decode._READ_WHOLE", 0)
    assert_shows(read(tmp_path, DECLARED["DICOM, frames"][:-100], "a.dcm")[0])


def test_deep_planes_of_ink_are_refused_and_not_garbled(tmp_path):
    data = tiff(np.stack([SIXTEEN] * 4), photometric="separated", planarconfig="separate")
    assert "save it as RGB" in read(tmp_path, data)[0]


def test_values_with_no_scale_name_the_setting(tmp_path):
    data = encoded(TWELVE.astype(np.float32), "TIFF")
    assert "data.white_level" in read(tmp_path, data)[0]
    assert_shows(read(tmp_path, data, white_level=4095)[0])


def test_rule_9_an_images_scale_is_its_own(tmp_path):
    alone = read(tmp_path, png(TWELVE))[0]
    (tmp_path / "b.png").write_bytes(png(SIXTEEN))
    np.testing.assert_array_equal(read(tmp_path, png(TWELVE))[0], alone)


def test_arrays_and_images_in_memory():
    assert_shows(preprocess(SIXTEEN, INPUTS))
    assert_shows(preprocess(TWELVE_COLOUR, INPUTS, white_level=4095), COLOUR)
    assert_shows(preprocess(Image.fromarray(TWELVE), INPUTS, white_level=4095))
    planar = tiff(np.moveaxis(TWELVE_COLOUR, 2, 0), photometric="rgb", planarconfig="separate")
    for data in (planar, png(TWELVE_COLOUR)):
        assert_shows(preprocess(Image.open(io.BytesIO(data)), INPUTS, white_level=4095), COLOUR)
    assert preprocess(TWELVE, INPUTS, white_level=3000)[-4:].min() == 255
