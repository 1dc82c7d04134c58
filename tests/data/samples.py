"""Small sources, opened directly: nothing here runs a model."""

import io

import numpy as np
from PIL import Image

from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.order import arrange
from dptta_jax.data.visits import choose_visits, open_catalog
from dptta_jax.inputs import InputSpec

INPUTS = InputSpec(16, 16, (0.5,) * 3, (0.5,) * 3)


def write_images(root, names, seed=0):
    """Each has other pixels."""
    for number, name in enumerate(names.split() if isinstance(names, str) else names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (number, seed, 7)).save(root / name, "PNG")
    return root


def encoded(pixels, kind, **options):
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(root, classes=4, domains=None, **options):
    """The catalog and its stream. `classes` is their count, or their names."""
    index = ClassIndex(classes, None) if isinstance(classes, int) else ClassIndex(len(classes), classes)
    catalog = open_catalog(str(root), index, split_into_domains=bool(domains), **options)
    return catalog, arrange(choose_visits(catalog, domains or "all", 5), 4, shuffle=False)


def domain_of(root, **options):
    return opened(root, **options)[1].visits[0].domain


def labels_of(stream):
    return [label for visit in stream.visits for label in visit.domain.labels.tolist()]
