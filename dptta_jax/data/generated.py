"""ImageNet-C's corruptions, generated on clean images by the `imagecorruptions` library.

They are close to the official files and not the same, so their scores are not ImageNet-C's.
"""

import dataclasses
import importlib
import inspect
import io
import threading
import zlib

import numpy as np
from PIL import Image

from dptta_jax.data.catalog import CLEAN, CORRUPTIONS, TUNING_CORRUPTIONS, Catalog, Domain
from dptta_jax.data.decode import open_image
from dptta_jax.data.preprocess import preprocess
from dptta_jax.errors import UserError, first_line
from dptta_jax.inputs import InputSpec

_AS_IMAGENET_C = InputSpec(224, 224, (0, 0, 0), (1, 1, 1), "bilinear", crop_fraction=0.875)
_global_generator = threading.Lock()  # the library draws from NumPy's global one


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
    photos = clean.domain(clean.default[0], 1)

    def domain(name: str, severity: int) -> Domain:
        return (
            photos if name == CLEAN else dataclasses.replace(photos, open=lambda i: corrupt(photos, i, name, severity))
        )

    return dataclasses.replace(
        clean,
        kind="generated",
        description=f"generated corruptions of {clean.description}",
        default=CORRUPTIONS,
        available=(*CORRUPTIONS, *TUNING_CORRUPTIONS, CLEAN),
        domain=domain,
        has_severities=True,
        generated=True,
    )


def corrupt(photos: Domain, index: int, name: str, severity: int) -> Image.Image:
    """The same for one file name, corruption and severity, whatever the run's seed and order."""
    import imagecorruptions

    image = photos.open(index)
    already_framed = isinstance(image, Image.Image) and image.size == (224, 224)
    pixels = preprocess(image, _AS_IMAGENET_C, "native" if already_framed else "model")
    seed = zlib.crc32(f"{photos.photo(index)}/{name}/{severity}".encode(errors="backslashreplace"))
    takes_seed = "seed" in inspect.signature(imagecorruptions.corruption_dict[name]).parameters
    with _global_generator:
        before = np.random.get_state()
        np.random.seed(seed)
        try:
            pixels = imagecorruptions.corrupt(pixels, severity, name, **({"seed": seed} if takes_seed else {}))
        finally:
            np.random.set_state(before)
    saved = io.BytesIO()
    Image.fromarray(pixels).save(saved, "JPEG", quality=85)  # as the official files were
    return open_image(saved)
