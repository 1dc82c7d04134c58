"""Each step of the argument in docs/nightly.md."""

import collections
import itertools

import jax
import numpy as np
import pytest

from dptta_jax import Adapter, Objective, Phase, Query, Recipe
from dptta_jax.engine.engine import Engine
from dptta_jax.engine.state import SOURCE
from dptta_jax.nightly import release
from dptta_jax.nightly.backlog import COST, COUNT_NOISE, Backlog, Picture
from dptta_jax.privacy import keys
from dptta_jax.serving.ledger import Ledger
from tests.helpers import TOY_NAMES, TOY_PARAMS, random_images, toy_predict


def terms(files, limit):
    """The pictures that each night adds. A file is a night, an owner and a picture, which is None if unreadable."""
    backlog, found = Backlog(Ledger(), limit, {}, {}), set()
    for night, owner, picture in files:
        if picture is not None:
            backlog.add(Picture(np.uint8([picture]), str(picture), owner))
        found |= {(night, int(pixels[0])) for pixels in backlog.pictures}
        backlog.clear()
    return found


@pytest.mark.parametrize("owners", [[None], "ab", "abcd"])
def test_rule_7_the_noise_pays_for_replacing_a_picture_by_any_other(owners):
    rng, worst = np.random.default_rng(0), 0
    for _ in range(20):
        files = [(n // 3, owners[rng.integers(len(owners))], int(rng.integers(7))) for n in range(9)]
        before = terms(files, 1)
        for old, new in itertools.product({picture for *_, picture in files}, [None, *range(8)]):
            if len({owner for _, owner, picture in files if picture == old}) > 1:
                continue  # it is in several owners' records
            replaced = [(night, owner, new if picture == old else picture) for night, owner, picture in files]
            changed = collections.Counter(night for night, _ in before ^ terms(replaced, 1))
            worst = max(worst, sum(count**2 for count in changed.values()))
    assert worst * (1 + COUNT_NOISE**-2) == pytest.approx((2 * COST) ** 2)


def test_rule_7_an_id_past_its_limit_takes_no_term_from_other_ids():
    planted = [(1, owner, number) for number, owner in enumerate("bcdef")]
    with_them, without = ([(0, "a", first + number) for number in range(5)] for first in (0, 10))
    assert len(terms(with_them + planted, 1) ^ terms(without + planted, 1)) == 3


def test_rules_9_and_11_only_a_noised_count_decides_or_is_kept():
    def counted(pictures, arrived, sigma=2.0):
        backlog = Backlog(Ledger(), 1, {}, {"uncounted": np.array([pictures])})
        backlog.note_arrivals(arrived)
        backlog.count(100, sigma, keys.secret_key())
        assert backlog.public.keys() == {"counted", "arrived"}
        return backlog.public["counted"]

    assert counted(500, [99, 99, 99]) == 0  # too few files have been touched for a look
    assert counted(299, [900, 300, 0]) == counted(300, [900, 600, 300]) == 300
    assert np.std([counted(500, [1000] * 3) for _ in range(200)]) == pytest.approx(2 * COUNT_NOISE, rel=0.3)


def test_rule_2_one_picture_fewer_changes_no_other_pictures_batch_key_or_divisor(monkeypatch):
    def measure(state, observation):
        return jax.random.normal(observation.key, (9,))

    def loss(example):
        return example.model(example.image * jax.random.uniform(example.key)).logits[0]

    recipe = Recipe([Phase(Query(measure)), Phase(Objective(example_loss=loss, tensors=TOY_NAMES))])
    steps = {"batch_size": 8, "learning_rate": 0, "clip_norm": 1e-3, "noise_multiplier": 0}
    adapter = Adapter(method=recipe, predict=toy_predict, params=TOY_PARAMS, adapts=TOY_NAMES, **steps)
    pictures = random_images(23)
    online, sums, close = adapter._model.session_for(pictures).engine, [], Engine.close_batch
    engine = Engine(recipe, online.recipe.hyper, online._queries, online.gradient, None, 3)
    monkeypatch.setattr(Engine, "close_batch", lambda self, s: sums.append((s.total, s.pending)) or close(self, s))
    for some in (pictures, pictures[1:]):
        release.learn(engine, keys.secret_key(), SOURCE, list(some), 20, True)
    assert [slots for _, slots in sums] == [8, 16, 20, 8, 8, 4] * 2
    moved = [np.linalg.norm(one - other) for (one, _), (other, _) in zip(sums[:6], sums[6:], strict=True)]
    assert moved[2] == pytest.approx(1, rel=1e-3) and sum(moved[3:]) == pytest.approx(1e-3, rel=1e-2)
