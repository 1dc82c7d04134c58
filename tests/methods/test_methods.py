import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dptta_jax.methods.augmentations import occlude_centre, shuffle_patches, shuffle_pixels
from dptta_jax.methods.entropies import entropy, opinion_entropy
from dptta_jax.methods.registry import METHODS
from tests.helpers import Driver, random_images, toy_method

IMAGE = jnp.arange(10 * 9 * 3, dtype=jnp.float32).reshape(10, 9, 3)
KEY, OTHER_KEY = jax.random.split(jax.random.key(0))


def test_patch_shuffle_moves_whole_tiles_and_leaves_the_border():
    def tiles(image):
        return [tuple(np.ravel(image[y : y + 2, x : x + 2])) for y in range(0, 8, 2) for x in range(0, 8, 2)]

    shuffled = shuffle_patches(IMAGE, KEY)
    assert sorted(tiles(shuffled)) == tiles(IMAGE) != tiles(shuffled) != tiles(shuffle_patches(IMAGE, OTHER_KEY))
    assert (shuffled[8:] == IMAGE[8:]).all() and (shuffled[:, 8:] == IMAGE[:, 8:]).all()


def test_pixel_shuffle_moves_whole_pixels():
    shuffled, original = (image.reshape(-1, 3).tolist() for image in (shuffle_pixels(IMAGE, KEY), IMAGE))
    assert sorted(shuffled) == original != shuffled


def test_occlusion_fills_the_centre_with_the_mean_colour():
    occluded = occlude_centre(IMAGE[:8, :8], KEY)
    assert (occluded[2:6, 2:6] == IMAGE[:8, :8].mean((0, 1))).all() and (occluded[:2] == IMAGE[:2, :8]).all()


def test_each_image_and_step_gets_a_fresh_permutation():
    run, same = Driver(toy_method("deyo"), "dp").start(rate=0.0, clip=1e6), random_images(1).repeat(8, 0)
    by_slot = [run.start(rate=0.0, clip=1e6).step(same, np.arange(8) == slot)[0][0] for slot in (0, 1, 4)]
    assert len({*by_slot, run.step(same, np.arange(8) == 4)[0][0]}) == 4


def test_come_filters_on_the_opinion_entropy():
    wide = jnp.array([2.0, 2.0, 2.0] + [-9.0] * 7)
    assert entropy(wide) < 0.5 * math.log(10) < opinion_entropy(wide)
    assert METHODS["deyo"](10).selection.keep((), wide) and not METHODS["deyo_come"](10).selection.keep((), wide)


def test_the_opinion_entropy_cannot_overflow_or_grow_the_logits():
    assert np.isfinite(jax.grad(opinion_entropy)(jnp.array([1e4, 0.0, -1e4]))).all()
    logits = jnp.array([2.0, 0.5, -1.0])
    assert jax.grad(opinion_entropy)(logits) @ logits == pytest.approx(0, abs=1e-6)


def test_eatas_redundancy_threshold_scales_with_the_classes():
    selection = METHODS["eata"](10, fisher_alpha=0).selection  # 0.5 for ten classes
    sure = 20 * jax.nn.one_hot(0, 10)
    assert selection.keep(selection.init(), sure)
    for share, kept in ((0.3, True), (0.4, False)):  # cosines of 0.39 and 0.55
        assert (
            selection.keep(selection.update(selection.init(), jnp.zeros(10).at[:2].set([share, 1 - share])), sure)
            == kept
        )
