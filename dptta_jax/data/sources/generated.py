"""ImageNet-C's corruptions, generated on clean images by the `imagecorruptions` library.

They are close to the official files and not the same, so their scores are not ImageNet-C's.
"""

import dataclasses
import functools
import importlib.util
import inspect
import io
import threading
import zlib
from typing import Any

import numpy as np
from PIL import Image

from dptta_jax.data.catalog import CLEAN, CORRUPTIONS, TUNING_CORRUPTIONS, Catalog, Domain, one_by_one
from dptta_jax.data.images.decode import OpenImage, open_bytes
from dptta_jax.data.images.preprocess import preprocess
from dptta_jax.errors import UserError, first_line
from dptta_jax.inputs import InputSpec

_AS_IMAGENET_C = InputSpec(224, 224, (0, 0, 0), (1, 1, 1), "bilinear", crop_fraction=0.875)
_loading = threading.Lock()


def generated_catalog(clean: Catalog) -> Catalog:
    try:
        importlib.import_module("imagecorruptions")
    except ImportError as error:
        raise UserError(
            f"data.generate cannot load its library ({first_line(error)}). In the checkout, run "
            "pip install '.[corruptions]'; its OpenCV also needs the system's libGL."
        ) from error
    if len(clean.default) != 1 or clean.has_severities:
        raise UserError(
            f"data.generate needs one set of clean images, which {clean.description} is not. Leave it unset."
        )
    [photos] = clean.domains([(clean.default[0], 1)])

    def domain(name: str, severity: int) -> Domain:
        if name == CLEAN:
            return photos
        return dataclasses.replace(
            photos, open=lambda index: corrupt(photos, index, name, severity), variant=f"{name}/{severity}"
        )

    return dataclasses.replace(
        clean,
        kind="generated",
        description=f"generated corruptions of {clean.description}",
        default=CORRUPTIONS,
        available=(*CORRUPTIONS, *TUNING_CORRUPTIONS, CLEAN),
        domains=one_by_one(domain),
        has_severities=True,
        generated=True,
    )


def corrupt(photos: Domain, index: int, name: str, severity: int) -> OpenImage:
    """The same for one file name, corruption and severity, whatever the run's seed and order."""
    with photos.opened(index) as image:
        already_framed = (image.shape[:2] if isinstance(image, np.ndarray) else image.size) == (224, 224)
        pixels = preprocess(image, _AS_IMAGENET_C, "native" if already_framed else "model", photos.white_level)
    seed = zlib.crc32(f"{photos.photo(index)}/{name}/{severity}".encode(errors="backslashreplace"))
    with _loading:
        library = _library()
    function = getattr(library, name)
    library.np.random = np.random.RandomState(seed)
    options = {"seed": seed} if "seed" in inspect.signature(function).parameters else {}
    corrupted = np.asarray(function(Image.fromarray(pixels), severity, **options)).astype(np.uint8)
    saved = io.BytesIO()
    Image.fromarray(corrupted).save(saved, "JPEG", quality=85)  # as the official files were
    return open_bytes(saved.getvalue())


class _NumpyOfOneThread(threading.local):
    """NumPy, with a `random` that each thread sets for itself."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


@functools.cache
def _library() -> Any:
    """A copy of the library's module for our threads: the original draws from NumPy's one global generator."""
    import numba

    spec = importlib.util.find_spec("imagecorruptions.corruptions")
    assert spec is not None and spec.loader is not None
    library: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    library.np = _NumpyOfOneThread()
    # Compiled loops need the real NumPy, and Numba's generator is already one for each thread.
    for name, value in vars(importlib.import_module(spec.name)).items():
        if numba.extending.is_jitted(value):
            setattr(library, name, numba.njit(nogil=True)(value.py_func))
    return library
