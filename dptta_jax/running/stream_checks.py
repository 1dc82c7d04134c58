"""What is settled from the stream before any step: that it has an image to read, and that δ suits its length."""

from collections.abc import Sequence
from typing import Any

from dptta_jax.config.schema import Config
from dptta_jax.data import identity
from dptta_jax.data.loader import read_image
from dptta_jax.data.order import PADDING, Stream
from dptta_jax.errors import NoImages, UserError
from dptta_jax.inputs import InputSpec
from dptta_jax.privacy.statement import delta_below


def with_fitting_delta(config: Config, stream: Stream, stored: Sequence[dict[str, Any]] = ()) -> Config:
    """The default δ is lowered where it must be. A job that is resumed keeps the δ that it had."""
    if config.mode != "dp" or config.delta * stream.images < 1 or any(one["delta"] == config.delta for one in stored):
        return config
    images = identity.counts(stream)[0]
    if config.delta * images < 1:
        return config
    fitting = delta_below(images)
    if config.delta == Config().delta:
        return config.updated({"delta": fitting})
    raise UserError(
        f"delta={config.delta:g} protects nothing on {images:,} images: it must be below 1/{images:,}. "
        f"Leave it unset, or set it to {fitting:g} or less."
    )


def check_readable(stream: Stream, inputs: InputSpec, preprocess: str) -> None:
    """It stops at the first image that can be read, so it tells no more than that one can."""
    first = None
    for visit, item in zip(stream.visit.flat, stream.item.flat, strict=True):
        if visit != PADDING:
            domain = stream.visits[visit].domain
            if not isinstance(fault := read_image(domain, int(item), inputs, preprocess), str):
                return
            first = first or f"{domain.files[item]}: {fault}"
    raise NoImages(f"None of the {stream.images:,} images can be read ({first}). Mend the files, or data.source.")
