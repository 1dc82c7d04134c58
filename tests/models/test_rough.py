import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dptta_jax import Adapter, UserError
from dptta_jax.models.rough import with_rough_gradient
from tests import helpers
from tests.helpers import TOY_NAMES, TOY_PARAMS, random_images, toy_predict

RNG = np.random.default_rng(0)


def test_each_image_keeps_its_own_longest_tokens_and_the_answer_is_exact():
    x, weight, slope = (np.float32(RNG.standard_normal(shape)) for shape in ((2, 5, 3), (3, 4), (2, 5, 4)))
    slope *= np.float32([[1, 100, 1, 100, 100], [1e4, 1e4, 100, 1e4, 100]])[..., None]
    answer, backward = jax.vjp(lambda *both: with_rough_gradient(jnp.matmul, 0.5, *both), x, weight)
    exact, exact_backward = jax.vjp(jnp.matmul, x, weight)
    np.testing.assert_array_equal(answer, exact)
    kept = np.float32([[0, 1, 0, 1, 1], [1, 1, 0, 1, 0]])[..., None]
    for found, expected in zip(backward(slope), exact_backward(slope * kept), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_it_changes_the_step_a_little_and_the_answers_not_at_all(tmp_path):
    model, images = helpers.write_timm_model(tmp_path, depth=2), random_images(4)

    def first_step(**fields):
        adapter = Adapter(model, learning_rate=1, clip_norm=1, noise_multiplier=0, batch_size=4, **fields)
        before = jax.tree.leaves(adapter.params)
        logits = adapter(images)
        moves = [(now - then).ravel() for now, then in zip(jax.tree.leaves(adapter.params), before, strict=True)]
        return logits, np.concatenate(moves) / np.linalg.norm(np.concatenate(moves))

    (logits, exact), (same, rough) = first_step(), first_step(backward_tokens=0.5)
    np.testing.assert_allclose(same, logits, atol=1e-5)
    assert 0.8 < exact @ rough < 0.9999


def test_a_model_without_tokens_refuses_it():
    steps = {"learning_rate": 1, "clip_norm": 1, "backward_tokens": 0.5}
    for model in (
        {"model": helpers.REFERENCE / "convnext"},
        {"predict": toy_predict, "params": TOY_PARAMS, "adapts": TOY_NAMES},
    ):
        with pytest.raises(UserError, match="backward_tokens (is for a ViT|applies to model=)"):
            Adapter(**model, **steps)
