"""DICOM, through pydicom, as a viewer would first show it."""

from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image

from dptta_jax.data.images.depth import Depth
from dptta_jax.errors import BadImage


def is_dicom(file: IO[bytes]) -> bool:
    head = file.read(132)
    file.seek(0)
    return head[128:] == b"DICM"


def read(file: Any, check_size: Callable[[int, int], None]) -> Image.Image:
    """The first frame. A grey one stays deep, and carries its `Depth`."""
    import pydicom
    from pydicom import pixels

    header = pydicom.dcmread(file, stop_before_pixels=True)
    if "Rows" not in header:
        raise BadImage("a DICOM file that holds no image")
    check_size(header.Columns, header.Rows)
    syntax = header.file_meta.TransferSyntaxUID
    if syntax.is_compressed and not pixels.get_decoder(syntax).is_available:
        raise BadImage(f"pydicom has no decoder for {syntax.name}; pip install python-gdcm")
    file.seek(0)
    values = pixels.pixel_array(pydicom.dcmread(file) if syntax.is_deflated else file, index=0)
    bits = header.BitsStored
    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
        bits = 16 if values.max() > 255 else 8
    if values.ndim == 3:
        return Image.fromarray(np.rint(values * (255 / (2**bits - 1))).clip(0, 255).astype(np.uint8))
    values, white = _windowed(values, header)
    image = Image.fromarray(values)
    image.info["depth"] = Depth(white, inverted=header.PhotometricInterpretation == "MONOCHROME1")
    return image


def _windowed(stored: np.ndarray, header: Any) -> tuple[np.ndarray, float | None]:
    """Values from 0, and the value of white if the file gives it."""
    from pydicom import pixels

    if not header.get("VOILUTSequence") and None in (header.get("WindowCenter"), header.get("WindowWidth")):
        signed = header.PixelRepresentation
        white = None if header.BitsStored == 16 and not signed else 2 ** (header.BitsStored - signed) - 1
        return stored.clip(0).astype(np.int32), white
    values = pixels.apply_modality_lut(stored, header)
    if header.get("VOILUTSequence"):
        values = pixels.apply_voi(np.rint(values).astype(np.int32), header)
        return values.astype(np.int32), 2 ** header.VOILUTSequence[0].LUTDescriptor[2] - 1
    # pydicom's output range depends on several tags. Values far outside the window show where it ends.
    black, white = pixels.apply_windowing(np.array([-1e12, 1e12]), header)
    return ((pixels.apply_windowing(values, header) - black) / (white - black)).astype(np.float32), 1
