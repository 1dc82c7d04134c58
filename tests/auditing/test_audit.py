import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dptta_jax import audit
from dptta_jax.auditing.attack import attack, attack_recipe
from dptta_jax.auditing.canaries import worst_case_game
from dptta_jax.auditing.verdict import claimed_epsilon, is_violation
from dptta_jax.engine import engine, queries
from dptta_jax.methods.registry import METHODS
from dptta_jax.privacy import clipping, keys, noise
from tests import helpers
from tests.helpers import resolved


def audited(runs, **fields):
    recipe = resolved({"learning_rate": 0.1, "clip_norm": 0.5, "public_data": "photos"} | fields)
    return attack(worst_case_game(recipe, 10), recipe, runs), claimed_epsilon(recipe)


@pytest.fixture(autouse=True)
def seeded_system_keys(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(keys, "secret_key", lambda: rng.integers(2**32, size=8, dtype=np.uint32))


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "independent") for name in METHODS), ("tent", "correlated"), ("sar", "correlated")]
)
def test_the_claim_holds_and_the_attack_comes_close_to_it(name, kind):
    runs, share = (1200, 0.7) if name in ("spa", "roid") else (4000, 0.8)  # their views are slow to compute
    runs *= 2 if name == "auto" else 1  # the attacker has all the equaliser's values to learn
    finding, claim = audited(runs, noise=kind, **{"method.name": name})
    assert finding.lower_bound < claim and share * claim < finding.gdp_estimate < claim


@pytest.mark.parametrize("mode", ["plain", "clip"])
@pytest.mark.parametrize("name", ["tent", "eata", "sar", "deyo_come"])
def test_shows_the_leak_without_noise(name, mode):
    finding, claim = audited(300, mode=mode, **{"method.name": name})
    assert claim is None and finding.accuracy == 100 and finding.lower_bound > 3


def test_finds_nothing_where_there_is_next_to_nothing():
    finding, claim = audited(2000, epsilon=0.01)
    assert finding.lower_bound == finding.gdp_estimate == 0 < claim


def halved_noise(patch):
    def draw(*given, real=noise.draw):
        drawn, state = real(*given)
        return drawn._replace(noise=jax.tree.map(lambda x: x / 2, drawn.noise)), state

    patch.setattr(noise, "draw", draw)


def replayed_each_step(patch):
    draw = noise.draw
    patch.setattr(noise, "draw", lambda strategy, steps, state, like: (draw(strategy, steps, state, like)[0], state))


def replayed_each_run(patch):
    patch.setattr(keys, "secret_key", lambda: np.arange(8, dtype=np.uint32))


def no_clipping(patch):
    patch.setattr(clipping, "clip", lambda grads, clip_norm, real: jnp.where(real, grads, 0))


def correlated_without_its_scale(patch):
    patch.setattr("dptta_jax.privacy.strategies.Strategy.column_norm", lambda self, steps: 1.0)


@pytest.mark.parametrize(
    "plant", [halved_noise, replayed_each_step, replayed_each_run, no_clipping, correlated_without_its_scale]
)
def test_catches_a_planted_fault(monkeypatch, plant):
    plant(monkeypatch)
    kind = "correlated" if plant is correlated_without_its_scale else "independent"
    assert is_violation(*audited(2000, epsilon=5, noise=kind))


def an_unpaid_round(patch):
    schedule = engine.schedule
    patch.setattr(engine, "schedule", lambda *given: [[*rounds, rounds[0]] for rounds in schedule(*given)])


def a_rounds_noise_replayed(patch):
    patch.setattr(
        engine, "released", lambda total, slots, key, sigma: (*queries.released(total, slots, key, sigma)[:2], key)
    )


@pytest.mark.parametrize(
    ("predictions", "plant"),
    [("final", None), ("online", None), ("final", an_unpaid_round), ("final", a_rounds_noise_replayed)],
)
def test_rule_12_a_whole_recipe_keeps_its_claim_and_a_planted_fault_is_caught(tiny, monkeypatch, predictions, plant):
    fields = {"method.name": "tests.engine.recipes:everything", "noise": "correlated", "predictions": predictions}
    recipe = helpers.plan(tiny | fields).recipe
    plant and plant(monkeypatch)
    finding, claim = attack_recipe(recipe, 16, 4000), claimed_epsilon(recipe)
    assert is_violation(finding, claim) == bool(plant) and finding.gdp_estimate > 0.6 * claim


def test_the_command_attacks_real_images_too_and_fails_on_a_violation(monkeypatch, capsys, tiny):
    words = ["--config=tent", "--runs=600", "--image_runs=200", *(f"--config.{k}={v}" for k, v in tiny.items())]
    for extra, code, verdict in ((["--config.mode=clip"], 0, "LEAK"), ([], 1, "VIOLATION")):
        replayed_each_run(monkeypatch)
        with pytest.raises(SystemExit) as stop:
            audit.main([*words, "--config.epsilon=1", *extra])
        printed = capsys.readouterr().out
        assert stop.value.code == code and verdict in printed and printed.count("100.0 %") == 2
