"""Ways to destroy the shape in one float [height, width, channels] image."""

import jax
import jax.numpy as jnp

TILES = 4  # along each side


def shuffle_patches(image: jax.Array, key: jax.Array) -> jax.Array:
    """Shuffles 4 × 4 tiles. A leftover border stays."""
    height, width = image.shape[0] // TILES, image.shape[1] // TILES
    tiled = image[: TILES * height, : TILES * width]
    tiles = tiled.reshape(TILES, height, TILES, width, -1).swapaxes(1, 2)
    shuffled = tiles.reshape(TILES * TILES, -1)[jax.random.permutation(key, TILES * TILES)].reshape(tiles.shape)
    return image.at[: TILES * height, : TILES * width].set(shuffled.swapaxes(1, 2).reshape(tiled.shape))


def shuffle_pixels(image: jax.Array, key: jax.Array) -> jax.Array:
    pixels = image.reshape(image.shape[0] * image.shape[1], -1)
    return pixels[jax.random.permutation(key, len(pixels))].reshape(image.shape)


def occlude_centre(image: jax.Array, key: jax.Array) -> jax.Array:
    """Fills the centred square of half the side with the image's mean colour."""
    height, width = image.shape[0] // 2, image.shape[1] // 2
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image.at[top : top + height, left : left + width].set(jnp.mean(image, axis=(0, 1)))


AUGMENTATIONS = {"patch": shuffle_patches, "pixel": shuffle_pixels, "occlusion": occlude_centre}
