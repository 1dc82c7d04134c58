"""Training for several epochs: sampling, its accounting, and optax's wrappers."""

import copy
import math

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.linalg import toeplitz

from dptta_jax import clip_and_noise, clip_per_example, epsilon_for, noise_multiplier_for, poisson_batches
from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD

PARAMS = jnp.zeros(3)
GRADS = np.full((4, 3), 0.5, np.float32)
SAMPLED = {"sampling_rate": 0.01, "steps": 200}
EPOCHS = {"max_appearances": 5, "min_separation": 20, "steps": 100}


@pytest.fixture(scope="module")
def sampled_sigma():
    return noise_multiplier_for(0.2, 1e-5, **SAMPLED)


def test_sampled_epsilon_is_the_pld_accountants_for_adding_or_removing():
    step = dp_accounting.PoissonSampledDpEvent(256 / 60_000, dp_accounting.GaussianDpEvent(0.8))
    expected = dp_accounting.pld.PLDAccountant().compose(step, 4688).get_epsilon(1e-5)
    assert epsilon_for(0.8, 1e-5, sampling_rate=256 / 60_000, steps=4688) == pytest.approx(expected, rel=1e-6)
    assert expected == pytest.approx(2.597, abs=1e-3)
    # One full batch: adding a record moves the sum half as far as replacing one.
    assert epsilon_for(3, sampling_rate=1, steps=1) == pytest.approx(epsilon_for(6), rel=1e-3)


def test_sampled_sigma_is_the_smallest_within_the_budget(sampled_sigma):
    assert epsilon_for(sampled_sigma, 1e-5, **SAMPLED) <= 0.2 < epsilon_for(sampled_sigma - 1e-5, 1e-5, **SAMPLED)
    assert epsilon_for(0, **SAMPLED) == math.inf and 100 < epsilon_for(0.01, **SAMPLED) < math.inf
    assert epsilon_for(3, 1e-15, **SAMPLED) < 1


def test_poisson_batches_hold_each_example_independently_in_few_shapes():
    batches = list(poisson_batches(200, 0.25, 2000, seed=0))
    held = np.array([np.bincount(indices[mask], minlength=200) for indices, mask in batches])
    assert held.shape == (2000, 200) and held.max() == 1 and np.abs(held.mean(0) - 0.25).max() < 0.04
    assert held.sum(1).var() == pytest.approx(200 * 0.25 * 0.75, rel=0.1)
    assert abs(np.corrcoef(held[1:].ravel(), held[:-1].ravel())[0, 1]) < 0.01
    assert {len(batch.indices) for batch in batches} <= {32, 48, 64, 80}


def test_sampling_is_secret_unless_seeded_and_keeps_empty_batches():
    first, second, seeded, again = (next(poisson_batches(10**4, 0.01, 1, seed=seed)) for seed in (None, None, 1, 1))
    assert set(first.indices) != set(second.indices) and set(seeded.indices) == set(again.indices)
    assert "secret" in repr(first)
    empty = list(poisson_batches(5, 1e-9, 3, multiple=4, seed=0))
    assert [(len(indices), mask.sum()) for indices, mask in empty] == [(4, 0)] * 3


def test_expected_batch_size_is_the_divisor_and_an_empty_batch_takes_a_noised_step(sampled_sigma):
    tx = clip_and_noise(1.0, copy.deepcopy(sampled_sigma), 0, expected_batch_size=2.5)
    update = jax.jit(lambda grads, mask=None: tx.update(grads, tx.init(PARAMS), PARAMS, mask=mask)[0])
    empty, masked, three = update(GRADS[:0]), update(GRADS, np.zeros(4, bool)), update(GRADS, np.arange(4) < 3)
    assert empty.all() and np.isfinite(empty).all()
    np.testing.assert_array_equal(empty, masked)
    np.testing.assert_allclose(three - empty, 3 * 0.5 / 2.5, atol=1e-5)
    assert clip_per_example(1.0, expected_batch_size=8).update(GRADS, ())[0].tolist() == [0.25] * 3


def test_a_run_may_have_no_steps_taken_or_none_left():
    assert epsilon_for(1.1, sampling_rate=0.1, steps=0) == epsilon_for(1.1, **EPOCHS | {"steps": 0}) == 0
    assert list(poisson_batches(100, 0.1, 0)) == []


@pytest.mark.parametrize("steps", [1 / (64 / 3136), 1 / np.float32(64 / 3136), 48.2, np.int64(49), jnp.int32(49)])
def test_steps_are_counted_alike_everywhere_however_they_were_computed(steps):
    assert epsilon_for(1.1, 1e-5, sampling_rate=64 / 3136, steps=steps) == pytest.approx(0.8976, abs=1e-4)
    assert len(list(poisson_batches(3136, 64 / 3136, steps))) == 49
    in_order = {"max_appearances": 7, "min_separation": 0.07 * 100}
    assert epsilon_for(9, steps=steps, **in_order) == epsilon_for(9, max_appearances=7, min_separation=7, steps=49)


@pytest.mark.parametrize("seed", [np.int64(3), np.uint8(3), jnp.int32(3)])
def test_a_seed_may_be_any_integer(seed):
    np.testing.assert_array_equal(*(next(poisson_batches(100, 0.1, 1, seed=given)).indices for given in (seed, 3)))


def test_a_priced_sigma_is_an_ordinary_number(sampled_sigma):
    assert jax.jit(lambda sigma: sigma * 1)(sampled_sigma) == np.float32(sampled_sigma)
    tx = optax.inject_hyperparams(clip_and_noise)(1.0, sampled_sigma, expected_batch_size=4)
    assert tx.init(PARAMS).hyperparams["noise_multiplier"] == np.float32(sampled_sigma)


@pytest.mark.parametrize(("momentum", "strategy"), [(0.0, FOR_PLAIN_SGD), (0.9, FOR_MOMENTUM)])
def test_epochs_in_a_fixed_order_are_priced_by_their_separation(momentum, strategy):
    def cost(hint):
        """Exact, for the worst record, when the transform is told `steps=hint`."""
        same_epoch = np.equal.outer(*[np.arange(100) // (hint or 100)] * 2)
        matrix = toeplitz(strategy.column(100), np.zeros(100)) * same_epoch / strategy.column_norm(hint)
        return np.linalg.norm(matrix.reshape(100, 5, 20).sum(1), axis=0).max()

    sigma = noise_multiplier_for(3, noise="correlated", momentum=momentum, **EPOCHS)
    assert sigma == pytest.approx(cost(100) * noise_multiplier_for(3), rel=1e-5) and cost(100) < 4.1
    assert max(map(cost, [None, 500, *range(1, 100)])) <= cost(100), "a wrong hint must not cost privacy"
    assert epsilon_for(sigma, noise="correlated", momentum=momentum, **EPOCHS) == pytest.approx(3, rel=1e-5)
    assert noise_multiplier_for(3, **EPOCHS) >= sigma
    independent = noise_multiplier_for(3, noise="independent", **EPOCHS)
    assert independent == pytest.approx(5**0.5 * noise_multiplier_for(3), rel=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda sigma: clip_and_noise(1, sigma, noise="correlated"), "independent noise only"),
        (lambda _: clip_and_noise(1, 1, noise="correlated", expected_batch_size=4), "independent noise only"),
        (lambda _: epsilon_for(1, noise="correlated", **SAMPLED), "independent noise only"),
        (lambda sigma: clip_and_noise(1, sigma), "expected_batch_size"),
        (
            lambda _: clip_and_noise(1, noise_multiplier_for(3, momentum=0, **EPOCHS), 0, "correlated", momentum=0.9),
            "same",
        ),
        (lambda _: clip_and_noise(1, noise_multiplier_for(3, noise="independent", **EPOCHS), 0, "correlated"), "same"),
        (lambda _: clip_and_noise(1, 1, expected_batch_size=0), "expected_batch_size must be"),
        (lambda _: clip_and_noise(1, 1).update(GRADS[:0], None), "set expected_batch_size"),
        (lambda _: epsilon_for(1, sampling_rate=0.1), "needs steps"),
        (lambda _: epsilon_for(1, steps=10), "needs sampling_rate"),
        (lambda _: epsilon_for(1, sampling_rate=256, steps=10), "at most 1"),
        (lambda _: epsilon_for(1, sampling_rate=0.1, steps=-1), "0 or more"),
        (lambda _: epsilon_for(1, max_appearances=2.5), "whole number"),
        (lambda _: noise_multiplier_for(1, sampling_rate=0.1, steps=0), "whole run"),
        (lambda _: epsilon_for(1, max_appearances=2, **SAMPLED), "Leave out max_appearances"),
        (lambda _: epsilon_for(1, min_separation=20, steps=100), "5 epochs"),
        (lambda _: epsilon_for(1, max_appearances=5, min_separation=20), "needs steps"),
        (lambda _: poisson_batches(0, 0.1, 1), "num_examples"),
        (lambda _: optax.MultiSteps(optax.chain(clip_and_noise(1, 1), optax.sgd(1)), 4).init(PARAMS), "clipped_sum"),
        (lambda _: optax.apply_if_finite(clip_per_example(1), 3).init(PARAMS), "Wrap only what follows"),
    ],
)
def test_mistakes_are_named(mistake, message, sampled_sigma):
    with pytest.raises(ValueError, match=message):
        mistake(sampled_sigma)


def test_multisteps_after_the_noise_is_warned_of_and_apply_if_finite_works_there():
    with pytest.warns(UserWarning, match="clipped_sum"):
        optax.chain(clip_and_noise(1, 1), optax.MultiSteps(optax.sgd(1), 16)).init(PARAMS)
    tx = optax.chain(clip_per_example(1), optax.apply_if_finite(optax.sgd(1), 3))
    updates, _ = jax.jit(tx.update)(GRADS * np.float32([[np.nan], [1], [1], [1]]), tx.init(PARAMS))
    assert updates.tolist() == [-0.375] * 3


@pytest.mark.parametrize("with_params", [True, False])
@pytest.mark.parametrize("make", [lambda: clip_and_noise(1.0, 1.0), lambda: clip_per_example(1.0)])
def test_mean_and_complex_gradients_are_refused(make, with_params):
    norm = {"scale": jnp.ones(4), "bias": jnp.zeros(4)}  # every leaf has one length, as a batch would
    for params, grads, message in [(norm, norm, "per-example gradients"), (PARAMS + 0j, GRADS + 2j, "Complex")]:
        tx = optax.chain(make(), optax.sgd(0.1))
        with pytest.raises(ValueError, match=message):
            tx.update(grads, tx.init(params), params if with_params else None)


def three_steps(tx, state):
    def step(state, _):
        return tx.update(GRADS, state, PARAMS)[::-1]

    return jax.lax.scan(step, state, length=3)[1]


@pytest.mark.parametrize(
    "options", [{"momentum": 0.9}, {"noise": "correlated"}, {"noise": "correlated", "steps": 2, "momentum": 0.9}]
)
def test_injected_hyperparameters_change_nothing_and_the_hints_stay_as_they_began(options):
    plain, injected = (
        make(1.0, 2.0, 7, **options) for make in (clip_and_noise, optax.inject_hyperparams(clip_and_noise))
    )
    state = injected.init(PARAMS)
    state.hyperparams.update({name: state.hyperparams[name] * 0 for name in {"steps", "momentum"} & set(options)})
    np.testing.assert_allclose(three_steps(injected, state), three_steps(plain, plain.init(PARAMS)), atol=1e-5)


def test_a_sigma_that_was_rounded_to_bfloat16_gives_no_less_noise():
    def size(sigma):
        tx = clip_and_noise(1.0, sigma, 0)
        return np.abs(tx.update(0 * GRADS, tx.init(PARAMS))[0]).sum()

    assert jnp.bfloat16(1.0038) == 1 and 1 <= size(jnp.bfloat16(1.0038)) / size(1.0038) < 1.001
