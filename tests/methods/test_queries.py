"""Each query on made-up features, through a stand-in for the engine that clips and noises as it does."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from dptta_jax import Context, Output, Release
from dptta_jax.methods.inputs import Anatomy, is_blank
from dptta_jax.methods.queries.class_means import ROUNDS, class_means
from dptta_jax.methods.queries.confidence_check import confidence_check, mix_check
from dptta_jax.methods.queries.margin_check import margin_check
from dptta_jax.methods.queries.matching import match_mix

COUNT = 1000


@functools.cache
def measurer(measure):
    def one(state, given):
        measured = measure(state, SimpleNamespace(**given))
        norm = jax.numpy.linalg.norm(ravel_pytree(measured)[0])
        return jax.tree.map(lambda part: part / jax.numpy.maximum(norm, 1), measured)

    return jax.jit(jax.vmap(one, (None, 0)))


def through(query, context, given, rounds=1, noise=0.0, seed=0, blanks=0):
    rng, state = np.random.default_rng(seed), jax.tree.map(np.array, query.init(context))
    for _ in range(rounds):
        each = jax.device_get(measurer(query.measure)(state, given | {"is_blank": np.arange(COUNT) < blanks}))
        mean = jax.tree.map(lambda part: part.mean(0) + rng.normal(0, noise, part.shape[1:]), each)
        state = jax.tree.map(np.array, query.update(state, Release(mean, noise, COUNT), context))
    return state


def context_of(weight, classes=None, kept=None, reports=None):
    source = {"head.weight": np.float32(weight), "head.bias": np.zeros(len(weight), np.float32)}
    anatomy, count = Anatomy(source, head="head", classes=classes), len(classes or range(max(len(weight), 2)))
    return Context(anatomy, count, source, source | (kept or {}), reports or {}, None, None)


def logits_of(context, tensors, features):
    tensors = context.candidate | tensors
    return np.asarray(context.anatomy.logits_of(features @ tensors["head.weight"].T + tensors["head.bias"]))


def two_classes(share, shift, apart=(2, 0)):
    labels = np.arange(COUNT) % 100 < 100 * share
    features = np.random.default_rng(0).standard_normal((COUNT, 2)) + np.outer(2 * labels - 1, apart) + shift
    return np.float32(features), labels


def corrected(query, context, features, labels, **options):
    """Top-1 before and after, and the proposal."""
    state = through(query, context, {"output": Output(logits_of(context, {}, features), features)}, **options)
    proposed = query.propose(state, context)
    return *((logits_of(context, one, features).argmax(1) == labels).mean() for one in ({}, proposed)), proposed


HEADS = {"one logit": ([[3, 0]], None), "two": ([[-1, 0], [2, 0]], None), "masked": ([[-1, 0], [9, 9], [2, 0]], (0, 2))}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("blanks", [0, 400])
def test_matching_mends_a_collapse_whatever_the_head_and_the_blank_frames(head, blanks):
    features, labels = two_classes(0.3, (3, 0))
    given = (match_mix([0.7, 0.3]), context_of(*HEADS[head]), features, labels)
    before, after, _ = corrected(*given, rounds=6, noise=0.02, blanks=blanks)
    assert before < 0.5 and after > 0.85


@pytest.mark.parametrize(("share", "stated", "noise"), [(0.3, 0.35, 0.0), (0.3, 0.45, 0.02), (0.03, 0.03, 0.15)])
def test_matching_leaves_a_sound_model_under_a_rough_mix_or_heavy_noise(share, stated, noise):
    given = (match_mix([1 - stated, stated]), context_of([[3, 0]]), *two_classes(share, 0))
    runs = np.array([corrected(*given, rounds=6, noise=noise, seed=seed)[:2] for seed in range(10)])
    assert (runs[:, 1] > runs[:, 0] - 0.015).all()


@pytest.mark.parametrize(("shift", "least", "most"), [(-4, 0.01, 0.045), (2, 0.03, 0.07)])
def test_few_answers_leave_a_dominant_class_and_no_more_go_to_it_than_the_mix_says(shift, least, most):
    (features, labels), context = two_classes(0.03, (shift, 0), apart=(0, 0)), context_of([[3, 0]])
    *_, proposed = corrected(match_mix([0.955, 0.045]), context, features, labels, rounds=12)
    assert least < logits_of(context, proposed, features).argmax(1).mean() < most


@pytest.mark.parametrize("head", HEADS)
def test_class_means_turn_the_head_toward_where_the_classes_now_lie(head):
    features, labels = two_classes(0.4, (0, 30), apart=(0.8, 1.5))
    context = context_of(*HEADS[head])
    before, after, proposed = corrected(class_means(), context, features, labels, rounds=len(ROUNDS), noise=0.002)
    assert after > before + 0.08
    assert head != "masked" or (proposed["head.weight"][1] == 9).all()


def answers(shares, margin, scale=1, turned=0):
    """Logits over ten classes, which are predicted this often with this margin, for features of length `scale`."""
    predicted = np.searchsorted(np.cumsum(shares), (np.arange(COUNT) + 0.5) / COUNT)
    logits = np.float32(scale * margin * np.eye(10)[np.roll(predicted, turned)])
    return Output(logits, np.full((COUNT, 1), scale, np.float32))


EVEN, HALF, MOST, ONE = [0.1] * 10, [0.55] + [0.05] * 9, [0.82] + [0.02] * 9, [1.0]
QUARTER = [0.28] + [0.08] * 9


def verdict_of(query, source, candidate, kept=None, reports=None, **options):
    context = context_of(np.zeros((10, 1)), kept=kept and {"head.bias": np.ones(10)}, reports=reports)
    given = {"source_output": source, "output": candidate, "kept_output": kept or source}
    state = through(query, context, given, **options)
    return query.keep(state), query.report(state)


@pytest.mark.parametrize(
    ("source", "candidate", "is_kept"),
    [
        ((EVEN, 3), (EVEN, 4), True),
        ((EVEN, 4), (EVEN, 4), False),
        ((EVEN, 4), (EVEN, 4.2), True),
        ((EVEN, 3), (ONE, 6), False),  # sure, and collapsed
        ((ONE, 6), (HALF, 4.5), False),  # it has more information, and is wrong on half of a one-class stream
        ((HALF, 4), (EVEN, 3.9), False),
        ((ONE, 4), ([0.0, 1.0], 6), False),  # surer, of another class
    ],
)
def test_steps_must_gain_confidence_and_leave_the_crowding_as_it_was(source, candidate, is_kept):
    assert (verdict_of(confidence_check(), answers(*source), answers(*candidate))[0] is True) == is_kept


@pytest.mark.parametrize(
    ("source", "candidate", "mix", "is_kept"),
    [
        ((EVEN, 3), (EVEN, 4), None, True),
        ((EVEN, 4), (EVEN, 4), None, False),
        ((EVEN, 4), (EVEN, 3.8, 2), None, False),  # surer only because its features are longer
        ((EVEN, 4), (EVEN, 4.4, 0.5), None, True),
        ((EVEN, 4), (EVEN, 3.9, 1, 500), None, True),  # as clear as the source, with other answers
        ((EVEN, 4), (EVEN, 3, 1, 500), None, False),
        ((HALF, 4), (EVEN, 3.9), None, True),  # a collapse is mended
        ((MOST, 4), (HALF, 4), None, False),  # a skewed stream has lost some of its common class
        ((MOST, 4), (HALF, 4), HALF, True),
        ((MOST, 4), (QUARTER, 4.5), None, False),  # both favour one class, so the source may be right
        ((MOST, 4), (QUARTER[::-1], 4.5), None, True),
        ((HALF, 4), (EVEN, 3.8), HALF, False),
        ((EVEN, 3), (ONE, 5), None, False),
    ],
)
def test_statistics_must_keep_their_lead_and_not_stay_crowded(source, candidate, mix, is_kept):
    assert (verdict_of(margin_check(mix), answers(*source), answers(*candidate))[0] is True) == is_kept


@pytest.mark.parametrize("check", [confidence_check, margin_check])
def test_noise_seldom_lets_a_slightly_worse_model_in_and_blank_frames_decide_nothing(check):
    given = (check(), answers(EVEN, 4), answers(EVEN, 3.9))
    assert sum(verdict_of(*given, noise=0.02, seed=seed)[0] is True for seed in range(50)) <= 1
    assert verdict_of(check(), answers(EVEN, 3), answers(EVEN, 6), answers(EVEN, 1), blanks=900)[0] is False


@pytest.mark.parametrize("check", [confidence_check, margin_check])
@pytest.mark.parametrize(("candidate", "kept", "expected"), [(3.8, 3.4, True), (3.4, 3.8, False), (2, 2.5, "source")])
def test_a_check_serves_the_best_of_three_models(check, candidate, kept, expected):
    assert verdict_of(check(), *(answers(EVEN, margin) for margin in (3, candidate, kept)))[0] == expected


def test_checks_in_a_row_pool_their_evidence():
    given, reports, doubts = (confidence_check(pooled_with="check"), answers(EVEN, 3), answers(EVEN, 3.5)), {}, []
    for seed in range(6):
        verdict, reports["check"] = verdict_of(*given, reports=reports, noise=0.08, seed=seed)
        doubts.append(reports["check"]["doubt"])
    assert verdict is True and doubts[-1] < doubts[0] / 2


def test_a_head_that_leads_away_from_the_mix_is_dropped():
    sound, collapsed = answers(EVEN, 4), answers(HALF, 4)
    assert [verdict_of(mix_check(EVEN), *pair)[0] for pair in ((collapsed, sound), (sound, collapsed))] == [True, False]


@pytest.mark.parametrize("check", [confidence_check, margin_check])
def test_collapsed_counts_bring_a_note_on_the_class_mix(check):
    def note(shares, names="abcdefghij"):
        return verdict_of(check(names=names), *[answers(shares, 6)] * 2)[1].get("note")

    assert "'a'" in note(HALF) and "class_mix=" in note(HALF) and not note(EVEN) and not note(HALF, None)


def test_a_frame_is_blank_if_flat_or_only_a_sensors_noise_and_not_for_low_contrast():
    noise = np.random.default_rng(0).integers(0, 6, (8, 8, 3))
    frames = np.uint8([noise, 255 - noise, 0 * noise + (9, 90, 200), 120 + noise, 8 * noise])
    assert jax.jit(jax.vmap(is_blank))(frames).tolist() == [True, True, True, False, False]
