import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dptta_jax import ClippedSum, clip_and_noise, clip_per_example, clipped_sum
from dptta_jax.privacy.clipping import weighted_clipped_sum

PARAMS = {"a": jnp.zeros((3, 2)), "b": [jnp.zeros(()), jnp.zeros((3, 2))]}
RANDOM = np.random.default_rng(0)
GRADS = jax.tree.map(lambda p: RANDOM.standard_normal((8, *p.shape), np.float32), PARAMS)
both_noises = pytest.mark.parametrize("noise", ["independent", "correlated"])


def flat(tree):
    return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(tree)])


def once(tx, grads=GRADS, params=PARAMS, **extra):
    return flat(jax.jit(lambda grads: tx.update(grads, tx.init(params), params, **extra)[0])(grads))


@functools.cache
def plainly(noise="independent", clip_norm=1.0):
    return once(clip_and_noise(clip_norm, 2.0, 0, noise))


def on_devices(function, *in_specs, **options):
    return jax.shard_map(function, mesh=Mesh(jax.devices()[:4], "d"), in_specs=in_specs, out_specs=P(), **options)


@pytest.mark.parametrize("tx", [clip_per_example(3.5), clip_and_noise(3.5, 0.0)])
def test_agrees_with_optax_on_finite_gradients(tx):
    total, clipped = jax.jit(optax.per_example_global_norm_clip)(jax.tree.leaves(GRADS), 3.5)
    assert 0 < clipped < 8
    np.testing.assert_allclose(once(tx), flat(total) / 8, atol=1e-6)


@given(arrays(np.float32, (1, 5), elements=st.floats(width=32)), st.sampled_from([1e-42, 1e-25, 1e-3, 1.0, 1e4, 1e38]))
def test_no_gradient_at_all_gets_past_the_bound(grad, clip_norm):
    assert np.linalg.norm(np.float64(jax.jit(clipped_sum)(grad, clip_norm).total)) <= clip_norm * (1 + 1e-6)


@pytest.mark.parametrize("clip_norm", [1e-36, 1e-25, 1.0, 1e25, 3e38])
def test_gradients_of_every_size_keep_their_direction_at_every_clip_norm(clip_norm):
    sizes = 10.0 ** np.arange(-36, 39)[:, None]
    grads, expected = np.float32(sizes * [0.6, -0.8])[:, None], np.minimum(sizes, clip_norm) * [0.6, -0.8]
    traced = jax.jit(jax.vmap(clipped_sum, (0, None)))(grads, clip_norm)
    constant = jax.jit(jax.vmap(lambda grad: clipped_sum(grad, clip_norm)))(grads)
    np.testing.assert_allclose([traced.total, constant.total], [expected, expected], rtol=1e-6)


def test_masked_and_non_finite_examples_add_zero_and_keep_their_slots():
    grads = jnp.array([[jnp.nan, 1e6, 0], [0, jnp.inf, 1], [jnp.nan, 1, 1], [1, 1, 1], [0, 0, 1]])
    mean = once(clip_per_example(1.0), grads, jnp.zeros(3), mask=jnp.array([True, True, False, False, True]))
    np.testing.assert_array_equal(mean, np.float32([0, 0, 0.2]))


def test_weights_apply_after_clipping_and_never_raise_the_bound():
    grads = jnp.array([[30, 40, 0], [30, 40, 0], [jnp.nan, 1, 1], [0, 0, 9], [1, 1, 1], [1, 1, 1]])
    summed = jax.jit(weighted_clipped_sum)(grads, 1.0, jnp.array([0.5, 0.5, 0, 7, -1, jnp.nan]))
    np.testing.assert_allclose(summed.total, [0.6, 0.8, 1], rtol=1e-6)


def test_half_precision_is_clipped_and_noised_in_float32():
    grads = np.random.default_rng(0).normal(size=(1, 5000)).astype(jnp.bfloat16)
    mean = once(clip_and_noise(1.0, 0.0), grads, grads[0])
    assert mean.dtype == np.float32 and np.linalg.norm(mean) == pytest.approx(1, abs=1e-6)


def test_noise_has_the_stated_size_and_is_new_for_each_leaf_and_step():
    params = {"a": jnp.zeros(20_000), "b": jnp.zeros(20_000)}
    tx, grads = clip_and_noise(2.0, 3.0, key=1), jax.tree.map(lambda p: jnp.zeros((4, *p.shape)), params)
    update = jax.jit(tx.update)
    first, state = update(grads, tx.init(params))
    second, _ = update(grads, state)
    draws = np.array(jax.tree.leaves([first, second])) * 4 / 6
    np.testing.assert_allclose(np.cov(draws), np.eye(4), atol=0.03)


def test_a_given_key_is_reproducible_and_keeps_all_64_bits():
    update = jax.jit(clip_and_noise(1, 1, 0).update)
    states = (clip_and_noise(1, 1, key).init(PARAMS) for key in (7, jax.random.key(7), 7 + 2**32))
    first, same, other = (flat(update(GRADS, state)[0]) for state in states)
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_the_state_does_not_print_its_key():
    assert "123456" not in repr(optax.chain(clip_and_noise(1, 1, key=123456)).init(PARAMS))


@both_noises
def test_chains_and_takes_traced_numbers_under_jit_and_vmap(noise):
    def update(clip_norm, sigma):
        tx = optax.chain(clip_and_noise(clip_norm, sigma, 0, noise), optax.sgd(0.1, momentum=0.9))
        return ravel_pytree(tx.update(GRADS, tx.init(PARAMS), PARAMS, mask=jnp.arange(8) < 5)[0])[0]

    batched = jax.jit(jax.vmap(update))(jnp.array([1.0, 2.0]), jnp.array([0.5, 3.0]))
    np.testing.assert_allclose(batched, [jax.jit(update)(1.0, 0.5), jax.jit(update)(2.0, 3.0)], atol=1e-6)


@pytest.mark.parametrize(("noise", "check_vma"), [("independent", True), ("correlated", True), ("independent", False)])
def test_under_shard_map_noise_is_added_once_after_the_sum(noise, check_vma):
    tx = clip_and_noise(1.0, 2.0, 0, noise, axis_name="d")
    sharded = on_devices(lambda grads, state: tx.update(grads, state)[0], P("d"), P(), check_vma=check_vma)
    np.testing.assert_allclose(flat(jax.jit(sharded)(GRADS, tx.init(PARAMS))), plainly(noise), atol=1e-6)


def test_explicitly_sharded_examples_and_parameters_change_nothing(noise="correlated"):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("d", "m"), axis_types=(AxisType.Explicit,) * 2)
    specs = {"a": P("d", None, "m"), "b": [P("d"), P("d")]}
    grads = jax.device_put(GRADS, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    tx = clip_and_noise(1.0, 2.0, 0, noise)
    with jax.set_mesh(mesh):
        mean = jax.jit(tx.update)(grads, tx.init(PARAMS))[0]
    np.testing.assert_allclose(flat(mean), plainly(noise), atol=1e-6)


def test_refuses_the_two_silent_mistakes_of_shard_map():
    def update(tx):
        def inner(params, data, state):
            return tx.update(jax.vmap(jax.grad(jnp.dot), (None, 0))(params, data), state)[0]

        return inner

    tx = clip_and_noise(1.0, 1.0, axis_name="d")
    with pytest.raises(ValueError, match="summed them across devices"):
        jax.jit(on_devices(update(tx), P(), P("d"), P()))(jnp.ones(3), jnp.ones((8, 3)), tx.init(jnp.ones(3)))
    tx = clip_and_noise(1.0, 1.0)
    with pytest.raises(ValueError, match="same noise"):
        jax.jit(on_devices(lambda grads, state: tx.update(grads, state)[0], P("d"), P()))(GRADS, tx.init(PARAMS))


@both_noises
def test_microbatches_accumulate_for_one_draw(noise):
    tx = optax.chain(clip_and_noise(1.0, 2.0, 0, noise), optax.sgd(1.0))
    microbatches = jax.tree.map(lambda g: g.reshape(4, 2, *g.shape[1:]), GRADS)
    summed, _ = jax.lax.scan(lambda s, g: (s + clipped_sum(g, 1.0), None), ClippedSum.zeros_like(PARAMS), microbatches)
    np.testing.assert_allclose(once(tx, summed), -plainly(noise), atol=1e-6)


def test_a_sum_that_was_clipped_more_loosely_gets_more_noise():
    loose = once(clip_and_noise(1.0, 2.0, 0), jax.jit(clipped_sum)(GRADS, 5.0))
    np.testing.assert_allclose(loose, plainly(clip_norm=5.0), atol=2e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: clip_and_noise(0, 1), "clip_norm"),
        (lambda: clip_and_noise(1e-35, 1), "Scale the loss"),
        (lambda: clip_and_noise(1e35, 1), "Scale the loss"),
        (lambda: clip_and_noise(1, 1, "seven").init(PARAMS), "key must be"),
        (lambda: clip_and_noise(1, -1), "noise_multiplier"),
        (lambda: clip_and_noise(1, float("nan")), "noise_multiplier"),
        (lambda: clip_and_noise(1, 1, noise="pink"), "correlated"),
        (lambda: once(clip_per_example(1), jnp.ones((3, 2)), jnp.ones((3, 2))), "per-example gradients"),
        (lambda: once(clip_per_example(1), mask=jnp.ones(3, bool)), "one flag for each"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_the_transforms_load_no_heavy_library_and_set_no_global_option():
    program = """
import sys, jax
before = dict(jax.config.values)
import dptta_jax
dptta_jax.clip_and_noise(1, dptta_jax.noise_multiplier_for(1), noise="correlated").init(jax.numpy.ones(2))
assert not {"flax", "orbax", "tensorflow_datasets", "tensorflow", "torch"} & set(sys.modules)
dptta_jax.Adapter
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
