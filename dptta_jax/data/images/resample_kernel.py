"""Pillow's fixed-point resampling, in loops that Numba turns into vector instructions."""

import numba
import numpy as np

from dptta_jax.data.images.resample import BITS


@numba.njit(nogil=True, cache=True)
def mix_rows(pixels: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Row i of the result is the rows from `starts[i]` on, weighted by `weights[i]`, a multiple of four of them."""
    length, last = pixels.shape[1], weights.shape[1] - 4
    mixed, sums = np.empty((len(starts), length), np.uint8), np.full(length, 1 << (BITS - 1), np.int32)
    for row in range(len(starts)):
        out = mixed[row]
        for tap in range(0, last + 1, 4):
            w, at = weights[row, tap : tap + 4], starts[row] + tap
            w0, w1, w2, w3 = w[0], w[1], w[2], w[3]
            a, b, c, d = pixels[at], pixels[at + 1], pixels[at + 2], pixels[at + 3]
            if tap < last:
                for x in range(length):
                    sums[x] += w0 * a[x] + w1 * b[x] + w2 * c[x] + w3 * d[x]
            else:
                for x in range(length):  # the casts keep Numba from widening to 64 bits
                    total = np.int32(sums[x] + w0 * a[x] + w1 * b[x] + w2 * c[x] + w3 * d[x])
                    out[x] = min(max(np.int32(total >> BITS), np.int32(0)), np.int32(255))
        for x in range(length if last else 0):
            sums[x] = 1 << (BITS - 1)
    return mixed


@numba.njit(nogil=True, cache=True)
def transposed(pixels: np.ndarray) -> np.ndarray:
    """Of RGB pixels as [height, 3 × width]."""
    height, width = len(pixels), pixels.shape[1] // 3
    turned = np.empty((width, 3 * height), np.uint8)
    for x in range(width):
        out, at = turned[x], 3 * x
        for y in range(height):
            out[3 * y], out[3 * y + 1], out[3 * y + 2] = pixels[y, at], pixels[y, at + 1], pixels[y, at + 2]
    return turned
