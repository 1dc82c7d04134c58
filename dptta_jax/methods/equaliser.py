"""The equaliser: a filter on the input that gives the stream about the spectrum of public images.

It needs no predictions, so it helps where most are wrong. It works in the DCT of the stem kernel's own window, and
folds into that kernel, so the model keeps its architecture.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Anatomy, Example, Public, is_blank
from dptta_jax.methods.records import Statistic

SHARE = 0.25
_CLIP = 5.0
_RING_EDGES = np.array([0.5, 1.5, 2.5, 3.7, 5.2, 7.5, 10.5, 14.5]) / 16  # in units of the highest frequency
_FLOOR = 3e-5  # the power of noise of 1.4 grey levels, which is not worth amplifying
_CHROMA = 0.5  # its log power varies twice as much between photos as luma's, so it counts half
_DEAD_ZONE = 0.3  # of log power: sets of clean photos differ by about this
_STRENGTH, _LARGEST_GAIN = 0.45, 1.5  # a strength of 0.5 would restore all the power; the gain is a logarithm
_FASTEST, _STEADY_NOISE = 0.12, 0.25  # the mean forgets as fast as this noise in it allows
_PILED_UP = 2.3  # about what correlated noise sums to, in units of one step's independent noise

_einsum = functools.partial(jnp.einsum, precision="highest")


class Spectrum(NamedTuple):
    """All but the last two have a log power for each ring."""

    reference: jax.Array
    excess: jax.Array  # the running mean of the stream's, over the reference
    estimate: jax.Array  # that, with as much of its noise removed as can be
    gains: jax.Array  # the logarithm of each DCT coefficient's, [channels, height, width]
    steps: jax.Array


@functools.cache
def equaliser(correlated: bool) -> Statistic:
    """`correlated` says which noise its releases have, and so how soon their mean can be trusted."""
    return Statistic(_measure, _CLIP, SHARE, _init, functools.partial(_update, correlated), _fold)


def suits(kernel: tuple[int, ...], image: tuple[int, ...]) -> bool:
    """Whether the stem's window is wide, as a ViT's patch is. In a narrow one the tiles' means hold most of the
    picture, so that amplifying all else distorts it.
    """
    return kernel[2] >= min(14, image[0] / 8)


def log_powers(image: jax.Array, window: tuple[int, ...]) -> jax.Array:
    """Of each ring, over the image's tiles. A tile's mean is in no ring, so brightness and colour are left alone."""
    (channels, height, width), rings = window, _rings(window)
    rows, columns = image.shape[0] // height, image.shape[1] // width
    tiles = image[: rows * height, : columns * width].reshape(rows, height, columns, width, channels) / 255
    power = jnp.square(_einsum("yixjc,kc,ui,vj->yxkuv", tiles, *_bases(window))).mean((0, 1))
    return rings.weights * jnp.log(_einsum("kuv,rkuv->r", power, rings.members) / rings.members.sum((1, 2, 3)) + _FLOOR)


def _init(public: Public) -> Spectrum:
    if public.anatomy.stem is None:
        raise UserError(
            "The equaliser changes the model's first layer, which a predict of your own hides. Give model=."
        )
    window = public.anatomy.tensors[public.anatomy.stem].shape[1:]
    reference = public.mean(lambda _, image: log_powers(image, window))
    zeros = jnp.zeros_like(reference)
    return Spectrum(reference, zeros, zeros, jnp.zeros(window), jnp.float32(0))


def _measure(example: Example) -> jax.Array:
    spectrum = example.released
    offset = log_powers(example.image, spectrum.gains.shape) - spectrum.reference - spectrum.estimate
    return offset * ~is_blank(example.image)  # a frame with no power at all says nothing of the camera


def _update(correlated: bool, spectrum: Spectrum, offset: jax.Array, noise: jax.Array) -> Spectrum:
    rings, steps, tolerated = _rings(spectrum.gains.shape), spectrum.steps + 1, _STEADY_NOISE / (noise + 1e-9)
    rate = jnp.maximum(1 / steps, jnp.minimum(tolerated / _PILED_UP if correlated else 2 * tolerated**2, _FASTEST))
    doubt = noise * (_PILED_UP * rate if correlated else jnp.sqrt(jnp.maximum(1 / steps, rate / 2)))
    excess = spectrum.excess + rate * (spectrum.estimate + offset - spectrum.excess)
    estimate = _einsum("rm,m,sm,s->r", rings.modes, rings.spreads / (rings.spreads + doubt**2), rings.modes, excess)
    sure = jnp.sign(estimate) * jnp.maximum(jnp.abs(estimate) - _DEAD_ZONE - 0.6 * doubt, 0)
    gains = jnp.clip(-_STRENGTH * sure / rings.weights, -_LARGEST_GAIN, _LARGEST_GAIN)
    return Spectrum(spectrum.reference, excess, estimate, _einsum("r,rkuv->kuv", gains, rings.members), steps)


def _fold(spectrum: Spectrum, anatomy: Anatomy) -> dict[str, jax.Array]:
    assert anatomy.stem is not None
    kernel, bases = anatomy.tensors[anatomy.stem], _bases(spectrum.gains.shape)
    std = np.array(anatomy.std, np.float32)[:, None, None]
    added = _einsum("ocij,kc,ui,vj->okuv", kernel / std, *bases) * jnp.expm1(spectrum.gains)
    return {anatomy.stem: kernel + std * _einsum("okuv,kc,ui,vj->ocij", added, *bases)}


class _Rings(NamedTuple):
    members: np.ndarray  # [rings, channels, height, width], 0 or 1
    weights: np.ndarray
    modes: np.ndarray  # the eigenvectors of a prior on shifts: they are mostly smooth from ring to ring
    spreads: np.ndarray  # its eigenvalues


@functools.cache
def _rings(window: tuple[int, ...]) -> _Rings:
    channels, height, width = window
    ring = np.searchsorted(_RING_EDGES, np.hypot(np.arange(height)[:, None] / height, np.arange(width) / width))
    chroma = np.arange(channels)[:, None, None] > 0
    pairs = np.array([(kind, number) for kind in np.unique(chroma) for number in np.unique(ring) if number])
    members = np.array([(chroma == kind) & (ring == number) for kind, number in pairs])
    kinds, numbers = pairs.T
    smooth = (kinds[:, None] == kinds) * np.exp(-np.square(numbers[:, None] - numbers) / 18)
    spreads, modes = np.linalg.eigh(4 * smooth + 0.25 * np.eye(len(pairs)))
    return _Rings(*(part.astype(np.float32) for part in (members, np.where(kinds, _CHROMA, 1), modes, spreads)))


def _bases(window: tuple[int, ...]) -> list[np.ndarray]:
    """An orthonormal DCT for each axis. Along the channels it gives luma, red less blue, and green against both."""
    from scipy.fft import dct  # slow to import

    return [dct(np.eye(size, dtype=np.float32), axis=0, norm="ortho") for size in window]
