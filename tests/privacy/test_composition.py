"""However the transforms are put together, the guarantee holds or the program is refused."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from dptta_jax import ClippedSum, clip_and_noise, clipped_sum, private_optimizer
from dptta_jax.privacy.noise import NoiseState

PARAMS = {"body": np.ones(3, np.float32), "head": np.ones(2, np.float32)}
GRADS = jax.tree.map(lambda leaf: np.zeros((4, *leaf.shape), np.float32), PARAMS)
GROUPS, HEAD = {"body": "frozen", "head": "trained"}, {"body": False, "head": True}
SGD, ZERO, MASK = optax.sgd(1.0), optax.set_to_zero(), np.arange(4) < 3
X = np.random.default_rng(0).standard_normal((8, 5), np.float32)


def loss(params, x):
    return params["body"] @ x[:3] + params["head"] @ x[3:]


def all_differ(noises):
    return all(np.abs(first - second).max() > 1e-4 for first, second in itertools.combinations(np.asarray(noises), 2))


@pytest.mark.parametrize("private", [clip_and_noise(1, 1), private_optimizer(SGD, 1, 1)])
@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda tx: optax.chain(optax.clip_by_global_norm(8), tx), "first in a chain"),
        (lambda tx: optax.chain(optax.clip_by_global_norm(8), optax.chain(tx, SGD)), "first in a chain"),
        (lambda tx: optax.named_chain(("clip", optax.clip_by_global_norm(8)), ("dp", tx)), "first in a chain"),
        (lambda tx: optax.chain(optax.freeze(HEAD), tx), "first in a chain"),
        (lambda tx: optax.multi_transform({"frozen": tx, "trained": tx}, GROUPS), "hides some parameters"),
        (lambda tx: optax.multi_transform({"frozen": ZERO, "trained": tx}, GROUPS), "hides some parameters"),
        (lambda tx: optax.masked(tx, HEAD), "hides some parameters"),
        (lambda tx: optax.conditionally_transform(tx, lambda step: step > 0), "before they are clipped"),
        (optax.flatten, "before they are clipped"),
    ],
)
def test_nothing_may_see_the_gradients_before_the_clipping(private, wrap, message):
    with pytest.raises(ValueError, match=message):
        wrap(private).init(PARAMS)


def test_anything_may_follow_the_noise():
    groups = optax.multi_transform({"frozen": ZERO, "trained": optax.adam(0.1)}, GROUPS)
    tx = optax.named_chain(("dp", optax.chain(optax.chain(clip_and_noise(1, 1), groups), SGD)), ("last", SGD))
    updates, state = jax.jit(tx.update)(GRADS, tx.init(PARAMS), PARAMS)
    assert updates["body"].tolist() == [0, 0, 0] and updates["head"].all()
    assert jax.tree.structure(optax.tree_map_params(tx, lambda leaf: leaf, state)) == jax.tree.structure(state)


def test_each_lane_of_a_vmap_has_noise_of_its_own():
    def first_step(rate, data):
        tx = optax.chain(clip_and_noise(1.0, 1.0, noise="correlated"), optax.sgd(rate))
        return tx.update(data, tx.init(data[0]))[0]

    over_both = jax.vmap(jax.vmap(first_step, (0, None)), (None, 0))
    assert all_differ(jax.jit(over_both)(np.ones(2), np.zeros((3, 4, 5))).reshape(6, 5))
    with jax.set_mesh(Mesh(jax.devices()[:2], "lanes", axis_types=(AxisType.Explicit,))):
        split = jax.device_put(np.zeros((2, 4, 5)), P("lanes"))
        assert all_differ(jax.jit(jax.vmap(first_step, (None, 0)))(1.0, split))


def test_differentiating_neither_repeats_noise_nor_draws_it_again():
    def runs(scale):
        def first_step(data, sigma):
            tx = clip_and_noise(1.0, sigma)
            return tx.update(data, tx.init(data[0]))[0]

        def both(data_and_sigma):
            data, sigma = data_and_sigma
            return jnp.stack([first_step(data, 1.0), first_step(np.zeros((4, 5)), sigma)])

        noises = jax.lax.map(both, (np.zeros((2, 4, 5)), np.ones(2))).reshape(4, 5)
        return (scale * noises).sum(), noises

    gradient, noises = jax.jit(jax.grad(jax.checkpoint(runs), has_aux=True))(np.ones(5))
    assert all_differ(noises)
    np.testing.assert_allclose(gradient, noises.sum(0), atol=1e-5)


def test_a_step_that_is_redone_from_a_checkpoint_has_new_noise():
    tx = clip_and_noise(1.0, 1.0, expected_batch_size=3)
    update = jax.jit(lambda state: tx.update(GRADS, state, mask=MASK))
    saved = serialization.to_bytes(update(jax.jit(tx.init)(PARAMS))[1])
    state = serialization.from_bytes(tx.init(PARAMS), saved)
    twice_in_one_program = jax.jit(lambda: [update(state)[0]["body"] for _ in range(2)])()
    assert all_differ([update(state)[0]["body"], update(state)[0]["body"], *twice_in_one_program])


def test_a_state_with_the_short_key_of_release_0_1_goes_on_with_a_full_one():
    tx = clip_and_noise(1.0, 1.0, noise="correlated")
    old = NoiseState(np.uint32([1, 2]), np.ones((4, 3), np.float32), np.int32(5))
    (first, state), (second, _) = map(jax.jit(lambda state: tx.update(np.zeros((1, 3)), state)), (old, old))
    assert state.key.shape == (8,) and state.steps == 6 and all_differ([first, second])


def test_a_given_key_comes_from_the_state_alone():
    """In the program it would reach the compilation cache, and hosts with keys of their own would hang."""
    keyless, tx = clip_and_noise(1.0, 1.0).init(PARAMS), clip_and_noise(1.0, 1.0, key=7)
    first, second = (jax.jit(one.update).lower(GRADS, keyless) for one in (tx, clip_and_noise(1.0, 1.0, key=8)))
    assert first.as_text() == second.as_text() and np.isnan(first.compile()(GRADS, keyless)[0]["body"]).all()
    with pytest.raises(ValueError, match="no key="):
        tx.update(GRADS, keyless)


def test_no_cpu_backend_is_needed(monkeypatch):
    """As under JAX_PLATFORMS=tpu, where JAX's own callbacks fail at this look-up."""

    def unknown(*_, **__):
        raise RuntimeError("Unknown backend cpu")

    tx = clip_and_noise(1.0, 1.0)
    program = jax.jit(lambda: tx.update(GRADS, tx.init(PARAMS))[0]["body"]).lower().compile()
    monkeypatch.setattr("jax._src.xla_bridge.local_devices", unknown)
    assert all_differ([program(), program()])


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_an_update_lowers_for_accelerators_without_float64(platform):
    tx = clip_and_noise(1.0, 1.0, 0, "correlated")
    traced = jax.jit(tx.update).trace(GRADS, tx.init(PARAMS))
    assert "f64" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_under_pmap_the_devices_make_one_release_or_are_refused():
    params, grads = np.zeros((2, 5), np.float32), np.zeros((2, 4, 5), np.float32)
    tx = clip_and_noise(1.0, 1.0, axis_name="d")
    first, second = jax.pmap(tx.update, "d")(grads, jax.pmap(tx.init)(params))[0]
    assert first.all() and first.tolist() == second.tolist()
    for tx in (clip_and_noise(1.0, 1.0), clip_and_noise(1.0, 1.0, key=1)):
        with pytest.raises(ValueError, match="axis_name"):
            jax.pmap(tx.update)(grads, jax.pmap(tx.init)(params))


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_along_a_second_axis_never_add_one_noise_to_different_sums(check_vma):
    tx, mesh = clip_and_noise(1.0, 1.0, axis_name="d"), Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("m", "d"))

    def noises(grads, spec, state, state_spec):
        def update(grads, state):
            return tx.update(grads, state._replace(key=state.key.ravel()))[0][None]

        specs = {"in_specs": (spec, type(state)(state_spec, (), P())), "out_specs": P(("m", "d"))}
        return np.asarray(jax.jit(jax.shard_map(update, mesh=mesh, check_vma=check_vma, **specs))(grads, state))

    state = tx.init(X[0])
    replicas = noises(X, P("d"), state, P())
    assert replicas.all() and (replicas == replicas[0]).all()
    runs = noises(X, P(("m", "d")), state._replace(key=jnp.stack([state.key] * 2)), P("m"))
    assert all_differ(runs[::2]) and (runs[::2] == runs[1::2]).all() if check_vma else np.isnan(runs).all()


def test_padding_never_counts_as_examples(caplog):
    tx, wrapper = clip_and_noise(1, 1, expected_batch_size=3), private_optimizer(SGD, 1, 1, expected_batch_size=3)
    state, unmasked = tx.init(PARAMS), clipped_sum(GRADS, 1.0, MASK) + clipped_sum(GRADS, 1.0)
    for mistake in (
        lambda: tx.update(GRADS, state),
        lambda: tx.update(GRADS, state, valid=MASK),
        lambda: tx.update(unmasked, state),
        lambda: jax.jit(lambda grads: tx.update(clipped_sum(grads, 1.0, MASK) + clipped_sum(grads, 1.0), state))(GRADS),
        lambda: clip_and_noise(1, 1).update(GRADS, state, masks=MASK),
        lambda: wrapper.update(GRADS, wrapper.init(PARAMS)),
        lambda: wrapper.clipped_grad(loss)(PARAMS, X),
        lambda: private_optimizer(SGD, 1, 1).update(GRADS, wrapper.init(PARAMS), value=0.5),
    ):
        with pytest.raises(ValueError, match="mask="):
            mistake()
    masked = ClippedSum.zeros_like(PARAMS) + clipped_sum(GRADS, 1.0, MASK)
    good, bad = (jax.jit(tx.update)(summed, state)[0]["body"] for summed in (masked, unmasked))
    assert np.isfinite(good).all() and np.isnan(bad).all() and caplog.text.count("had no mask=") == 1


@pytest.mark.parametrize("way", ["per example", "clipped_grad", "microbatches on devices"])
def test_the_wrapper_clips_and_moves_the_trainable_leaves_alone(way):
    decaying = optax.chain(optax.add_decayed_weights(0.5, {"body": True, "head": True}), SGD)
    sharded = way == "microbatches on devices"
    tx = private_optimizer(decaying, 1.0, 0.0, trainable=lambda _: HEAD, axis_name="d" if sharded else None)

    def step(state, x):
        if way == "per example":
            return state.apply_gradients(grads=jax.vmap(jax.grad(loss), (None, 0))(state.params, x))
        return state.apply_gradients(grads=tx.clipped_grad(loss, 2 if sharded else None)(state.params, x))

    if sharded:
        step = jax.shard_map(step, mesh=Mesh(jax.devices()[:2], "d"), in_specs=(P(), P("d")), out_specs=P())
    params = jax.jit(step)(TrainState.create(apply_fn=None, params=PARAMS, tx=tx), X).params
    clipped = X[:, 3:] / np.maximum(1, np.linalg.norm(X[:, 3:], axis=1, keepdims=True))
    np.testing.assert_allclose(params["head"], 0.5 - clipped.mean(0), rtol=1e-5)
    np.testing.assert_array_equal(params["body"], PARAMS["body"])


def test_the_wrapper_adds_the_stated_noise_and_keeps_the_states_dtypes():
    tx, params = private_optimizer(optax.sgd(1.0, momentum=0.9), 2.0, 3.0, key=0), jnp.zeros(5000, jnp.bfloat16)
    updates, state = jax.jit(tx.update)(np.zeros((4, 5000)), tx.init(params), params)
    assert np.float32(updates).std() == pytest.approx(2 * 3 / 4, rel=0.03)
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, tx.init(params))


@pytest.mark.parametrize("trainable", [GROUPS, False])
def test_trainable_must_be_flags(trainable):
    with pytest.raises(ValueError, match="True or False"):
        private_optimizer(SGD, 1, 1, trainable=trainable).init(PARAMS)
