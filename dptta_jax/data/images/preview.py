"""Looks at a few of a domain's images before the run, to warn their owner. Nothing acts on what it finds."""

import numpy as np

from dptta_jax.data.catalog import Domain
from dptta_jax.data.images.decode import as_displayed, decoded_bytes, with_all_bits
from dptta_jax.data.images.depth import DeepImage
from dptta_jax.errors import BadImage

_SAMPLE = 16
_NEARLY_BLACK = 64  # of 255: what 14 bits reach in a file of 16


def pixel_notes(name: str, domain: Domain) -> list[str]:
    sample = np.unique(np.linspace(0, len(domain.files) - 1, _SAMPLE).astype(int)).tolist()
    faults, dark, deep = [], [], 0
    for index in sample:
        try:
            brightest = _brightest(domain, index)
        except BadImage as error:
            faults.append(f"{domain.files[index]}: {error}")
            continue
        deep += brightest is not None
        if brightest is not None and brightest <= _NEARLY_BLACK:
            dark.append(domain.files[index])
    notes = []
    if 2 * len(faults) > len(sample):
        notes.append(f"{len(faults)} of {len(sample)} images sampled in {name} are unreadable ({faults[0]}).")
    if dark:
        mend = "Set data.white_level to the value of white: 4095 for 12 bits."
        notes.append(
            f"{len(dark)} of {deep} deep images sampled in {name} are nearly black, or blank, such as {dark[0]}. "
            + (f"Check that white is as high as {domain.white_level} in them." if domain.white_level else mend)
        )
    return notes


def _brightest(domain: Domain, index: int) -> int | None:
    """How far the values of a deep image that declares no white reach, of 255. Others are not decoded."""
    with domain.opened(index) as image:
        if isinstance(image, np.ndarray):
            return None
        decoded_bytes(image := with_all_bits(image))
        if not isinstance(image, DeepImage) or image.depth.white:
            return None
        pixels = np.asarray(as_displayed(image, domain.white_level))
        return int(255 - pixels.min() if image.depth.inverted else pixels.max())
