"""DICOM, through pydicom, as a viewer would first show it."""

import io
import re
from typing import Any

import numpy as np

from dptta_jax.data.images.depth import FULL, DeepImage, Depth
from dptta_jax.errors import BadImage

# Without a preamble a file begins with a tag of an early group, and then a value representation or a short length.
_FIRST_ELEMENT = re.compile(rb"(?s)([\x02\x08\x10\x18\x20\x28]\0|\0\x08)..([A-Z]{2}|.\0\0\0)")
_READ_WHOLE = 64 * 2**20  # bytes. Of a longer file, only the first frame is read
_BYTES_A_PIXEL = 16  # pydicom windows in float64


def is_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM" or bool(_FIRST_ELEMENT.match(head))


def open_dicom(file: Any) -> DeepImage:
    """The first frame."""
    import pydicom
    from pydicom import pixels, uid

    header: Any = pydicom.dcmread(file, stop_before_pixels=True, force=True)
    if "Rows" not in header:
        raise BadImage("a DICOM file that holds no image")
    if not header.file_meta.get("TransferSyntaxUID"):
        implicit, little = header.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = header.file_meta.TransferSyntaxUID
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):  # enhanced CT and MR
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            header.update(_first(_first(header.get(groups), {}).get(name), {}))

    def stored() -> np.ndarray:
        source = file
        if file.seek(0, io.SEEK_END) <= _READ_WHOLE or syntax.is_deflated or not header.preamble:
            file.seek(0)
            source = pydicom.dcmread(file, force=True)  # which forgives a file that is not as its header says
            source.file_meta.TransferSyntaxUID = syntax
        try:
            return pixels.pixel_array(source, index=0)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1].strip()[:120]
            raise BadImage(
                f"it is damaged, or needs a decoder for {syntax.name}: pip install 'pylibjpeg[all]' ({reason})"
            ) from error

    bits, signed = header.get("BitsStored") or 32, header.get("PixelRepresentation") == 1
    if header.PhotometricInterpretation == "PALETTE COLOR":
        depth, read = Depth(wide=True), lambda: pixels.apply_color_lut(stored(), header)
    elif header.get("SamplesPerPixel", 1) > 1:
        depth, read = Depth(2**bits - 1 if bits != 16 else None), stored
    elif table := _first(header.get("VOILUTSequence")):
        entry_bits = table.LUTDescriptor[2] if _entries(table, header).max() >> table.LUTDescriptor[2] == 0 else 16
        depth, read = Depth(2**entry_bits - 1), lambda: _looked_up(_rescaled(stored(), header), table, header)
    elif window := _window(header):
        depth, read = Depth(255), lambda: pixels.apply_windowing(_rescaled(stored(), header), window)
    else:
        largest = 2 ** (bits - signed) - 1
        depth = Depth(largest) if bits < 16 else Depth(wide=bits > 16, largest=min(largest, FULL))
        read = (lambda: stored().clip(0)) if signed else stored
    # A file that has both says the same thing twice.
    inverted = header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return DeepImage((header.Columns, header.Rows), depth._replace(inverted=inverted), read, _BYTES_A_PIXEL, file=file)


def _first(value: Any, default: Any = None) -> Any:
    """Of a tag that may be absent or empty, or hold one value or several."""
    return value if isinstance(value, int | float) else value[0] if value else default


def _numbers(value: Any) -> list[float]:
    """Some scanners write a decimal comma, which pydicom leaves as text."""
    values = [value] if isinstance(value, str | int | float | None) else value
    return [float("nan" if one in (None, "") else str(one).replace(",", ".")) for one in values]


def _window(header: Any) -> Any:
    """The first usable window, as a data set under which pydicom gives values from 0 to 255; None if there is none."""
    import pydicom

    pairs = zip(_numbers(header.get("WindowCenter")), _numbers(header.get("WindowWidth")), strict=False)
    if not (usable := [pair for pair in pairs if np.isfinite(pair).all() and pair[1] > 0]):
        return None
    centre, width = usable[0]
    function = str(header.get("VOILUTFunction")).upper()
    window: Any = pydicom.Dataset()
    if function not in ("SIGMOID", "LINEAR_EXACT"):  # the usual function is for whole numbers
        function = "LINEAR_EXACT" if width < 1 or "BitsStored" not in header else "LINEAR"
    window.update({"WindowCenter": centre, "WindowWidth": width, "VOILUTFunction": function})
    window.update({"PhotometricInterpretation": "MONOCHROME2", "BitsStored": 8, "PixelRepresentation": 0})
    return window


def _rescaled(values: np.ndarray, header: Any) -> np.ndarray:
    if table := _first(header.get("ModalityLUTSequence")):
        return _looked_up(values, table, header)
    return values * np.float32(_first(header.get("RescaleSlope")) or 1) + _first(header.get("RescaleIntercept"), 0)


def _looked_up(values: np.ndarray, table: Any, header: Any) -> np.ndarray:
    """pydicom keeps the index in the entries' type, so that with 8-bit entries it wraps."""
    entries, start = _entries(table, header), table.LUTDescriptor[1]
    if start >= 2**15 and _first(header.get("RescaleIntercept"), 0) < 0:  # a signed number, stored as unsigned
        start -= 2**16
    return entries.take(np.rint(values).astype(np.int32) - start, mode="clip")


def _entries(table: Any, header: Any) -> np.ndarray:
    if not isinstance(table.LUTData, bytes):
        return np.array(table.LUTData, np.uint16, ndmin=1)
    count, word = table.LUTDescriptor[0] or 2**16, "<u2" if header.original_encoding[1] else ">u2"
    return np.frombuffer(table.LUTData, word if len(table.LUTData) >= 2 * count else np.uint8)[:count]
