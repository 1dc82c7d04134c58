"""Each step of the argument for an `Adapter` that is given no ids, in docs/guarantee.md."""

import itertools
import json
import math

import jax
import numpy as np
import pytest
from safetensors import safe_open

from dptta_jax import Adapter, Phase, Query, Recipe
from dptta_jax.adapt.state import Info
from dptta_jax.engine.state import State
from dptta_jax.privacy.repeats import content_cost
from dptta_jax.privacy.strategies import FOR_MOMENTUM, FOR_PLAIN_SGD, INDEPENDENT
from dptta_jax.serving.calls import AdapterState, Call, CallQueue
from dptta_jax.serving.feeder import Position
from dptta_jax.serving.ledger import Ledger
from tests.serving.test_adapter import IMAGES, OWN, toy

NO_ANSWERS = Info.without_gradients(np.zeros((8, 10)))


class Recorder:
    """Stands in for a feeder."""

    def predict(self, at, images, source):
        return images

    def submit(self, at, slots):
        self.adds = ~slots.is_copy
        return at, slots.images


def terms(pictures):
    """For each slot, the picture whose term it adds, as a one-hot row."""
    queue = CallQueue(feeder := Recorder(), AdapterState(Position(State(None, None))), Ledger(), 1, None)
    queue.answer(Call(np.zeros((len(pictures), 2)), [(None, picture) for picture in pictures]))
    return np.eye(4)[list(pictures)] * feeder.adds[:, None]


def test_rule_7_the_noise_pays_for_replacing_a_picture_by_any_other(monkeypatch):
    monkeypatch.setattr("dptta_jax.serving.calls.sampled", lambda sample, *_: sample)
    streams = {pictures: terms(pictures) for pictures in itertools.product(range(4), repeat=4)}
    changes = np.array(
        [
            streams[pictures] - streams[tuple(new if one == old else one for one in pictures)]
            for pictures, old, new in itertools.product(streams, range(4), range(4))
        ]
    ).reshape(-1, 2, 2, 4)  # two sums of two slots
    by_picture, by_slot = np.abs(changes.sum(2)).sum(2), np.abs(changes).sum((2, 3))
    assert np.linalg.norm(by_picture, axis=1).max() == pytest.approx(2 * content_cost(True))
    assert np.linalg.norm(by_slot, axis=1).max() == pytest.approx(2 * content_cost(False))
    for strategy in (INDEPENDENT, FOR_PLAIN_SGD, FOR_MOMENTUM):
        first, second = strategy.column(1000), np.append(0, strategy.column(999))
        moved = np.linalg.norm(np.unique(by_picture, axis=0) @ [first, second], axis=1) / strategy.column_norm(1000)
        assert moved.max() <= 2 * content_cost(not strategy.decays) + 1e-9


def total(adapter):
    return np.asarray(adapter._model.session.calls.current().at.state.total)


def test_rules_7_and_11_a_copy_adds_nothing_and_nothing_public_shows_it(tmp_path):
    adapter, stored = toy(), []
    adapter(IMAGES[:1])
    once = total(adapter)
    adapter(IMAGES[[0, 0]])
    assert once.any() and np.array_equal(total(adapter), once)
    for number, order in enumerate(([1] * 8 + [0], [2, 3, 4, 5, 6, 7, 8, 9, 0])):
        (one := toy())(IMAGES[order])
        one.save(tmp_path / str(number))
        with safe_open(tmp_path / f"{number}/adapter.safetensors", "np") as file:
            stored.append(json.loads(file.metadata()["about"]) | {"ids": None, "lineage": None})
    assert stored[0] == stored[1] and "every copy" in stored[0]["privacy"]["adjacency"]

    restored = Adapter.restore(tmp_path / "0", **OWN)
    restored(IMAGES[1:2])
    assert restored.pending == 1 and not total(restored).any()
    restored.reset()  # which must not forget that picture along with its pending copy
    restored(IMAGES[:2])  # the first was pending when it was saved
    np.testing.assert_allclose(total(restored), once, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "noise", "cost"),
    [("tent", "independent", math.sqrt(5) / 2), ("tent", "correlated", 1.5), ("deyo", "independent", 1.5)],
)
def test_rule_7_a_step_with_an_image_that_has_no_id_has_more_noise_and_a_smaller_rate(monkeypatch, method, noise, cost):
    adapter, hypers = toy(method, noise=noise, noise_multiplier=2.0, batch_size=2), []
    programs = adapter._model.session_for(IMAGES).engine.gradient
    monkeypatch.setattr(programs, "release", lambda state, params, hyper, total: hypers.append(hyper) or state)
    monkeypatch.setattr(programs, "gather", lambda given, batch: (given[-1], NO_ANSWERS))
    monkeypatch.setattr("dptta_jax.serving.calls.sampled", lambda sample, *_: sample)
    adapter(IMAGES[:1]), adapter(IMAGES[1:4], ids=range(3))
    found = [float(number) for hyper in hypers for number in (hyper.noise_multiplier, hyper.learning_rate)]
    assert found == pytest.approx([2 * cost, 0.05 / cost, 2, 0.05]) and adapter.privacy["noise_multiplier"] == 2


@pytest.mark.parametrize(
    ("measure", "cost"),
    [(lambda _, seen: seen.image.mean(), math.sqrt(5) / 2), (lambda _, seen: jax.random.uniform(seen.key), 1.5)],
)
def test_rule_7_so_has_a_round_and_its_release_says_so(monkeypatch, measure, cost):
    monkeypatch.setattr("dptta_jax.build.check_queries", lambda *_: None)
    noises = []
    query = Query(measure, lambda state, release, _: noises.append(release.noise) or state)
    adapter = Adapter(method=Recipe([Phase(query, images=8)]), **OWN, adapts="norm.*", batch_size=8, noise_multiplier=2)
    adapter(IMAGES[:8]), adapter(IMAGES[8:16], ids=range(8))
    assert noises == pytest.approx([2 * cost / 8, 2 / 8], rel=1e-4)
