"""The check of new BatchNorm statistics, and of gradient steps among many classes. Either can change most answers.

Confidence misleads here. New statistics scale the features up or down, and a collapsed source is sure of its wrong
answers. So an image's *lead* is the margin between its two best logits for each unit of its features' length. It is
compared with the source's lead on the same image, as a ratio, which has the same size in every model.

Statistics from a skewed stream take away some of what marks its common class. Such a candidate still gives that class
more than its share, whereas one that has mended a collapse does not. So its *crowding* counts against it: the squared
distance of its counts from even ones. That is worst where the source crowds the same classes, since it may then be
right. So the dot product of the two models' gaps from even counts, their *shared crowding*, may count instead.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax.methods.inputs import Context, Observation, Release
from dptta_jax.methods.phases import Query
from dptta_jax.methods.queries import verdicts
from dptta_jax.methods.queries.common import FEWEST_PRESENT, share_present
from dptta_jax.methods.queries.verdicts import Check, binned

# What an image earns if its answer changes. Statistics change many answers only under a shift, and then the source's
# are the less likely to be right.
_CHANGED = 0.15
_CROWDING, _FROM_THE_MIX = 0.8, 0.3  # what a unit costs: of crowding, and of a rise in the distance from a stated mix
# What shared crowding costs, at these levels of noise. Noisy statistics are shrunk, so sound ones leave some too.
_NOISES, _SHARED = (0.006, 0.018), (1.8, 0.9)
_BY_IMAGE = 0.35  # the spread of one image's gain


def margin_check(
    mix: Sequence[float] | None = None, names: Sequence[str] | None = None, margin: float = 0.015
) -> Query:
    """A gain counts above `margin`. With the classes' `names`, it notes when the predictions look collapsed."""
    costs = _CROWDING * np.eye(2, 3) if mix is None else _FROM_THE_MIX * np.array([[1, 0, -1], [0, 1, -1]])

    def first(context: Context) -> Check:
        # Of the two scores, and of the three models' counts. The squares of those that are not zero add up to 1.
        if verdicts.has_kept(context):
            return Check(True, np.sqrt([0.32, 0.32, 0.14, 0.14, 0.08]))
        return Check(False, np.sqrt([0.64, 0, 0.24, 0, 0.12]))

    def update(state: Check, release: Release, context: Context) -> Check:
        weights = np.where(state.weights, state.weights, np.inf)
        present = share_present(release.mean[1][0] / weights[2], release.noise / weights[2])
        if present < FEWEST_PRESENT:
            return state
        units = np.array([1 + _CHANGED, 1 + _CHANGED, 1, 1, 1]) / weights / present
        scores, shares, noises = release.mean[0] * units[:2], release.mean[1] * units[2:, None], release.noise * units
        gaps = shares - (shares.mean(1, keepdims=True) if mix is None else binned(np.array(mix)))
        crowding = (np.square(gaps).sum(1) - (gaps.shape[1] - (mix is None)) * noises[2:] ** 2).clip(0)
        doubts = 2 * noises[2:] * np.sqrt(crowding + gaps.shape[1] / 2 * noises[2:] ** 2)
        doubt = math.hypot(noises[0], *costs[0] * doubts, _BY_IMAGE / math.sqrt(release.images * present))
        cost = costs @ crowding
        if mix is None:
            cost = np.maximum(cost, np.interp(release.noise, _NOISES, _SHARED) * _shared_crowding(gaps))
        gains = (scores - cost) * (1, state.has_kept)
        least = (shares - 2 * noises[2:, None])[[0, 1 if state.has_kept else 2, 2]]
        state = state._replace(gains=gains, parts=np.array([scores, crowding[:2]]), doubt=doubt)
        return verdicts.decided(state, margin, least)

    report = functools.partial(verdicts.report, parts=("lead", "crowding"), names=names)
    return Query(_measure, update, first, keep=verdicts.keep, report=report)


def _shared_crowding(gaps: np.ndarray) -> np.ndarray:
    """Of the candidate and of the kept model, with the source. It is 1 if both give every image to the same class."""
    return gaps[:2] @ gaps[2] / (1 - 1 / gaps.shape[1])


def _measure(state: Check, observation: Observation) -> tuple[jax.Array, jax.Array]:
    logits, features = (jnp.stack(parts) for parts in zip(*verdicts.outputs(observation), strict=True))
    best, answers = jax.lax.top_k(logits, 2)
    leads = (best[:, 0] - best[:, 1]) / (jnp.linalg.norm(features, axis=1) + 1e-12)
    ratios = jnp.clip(2 * (leads[:2] - leads[2]) / (leads[:2] + leads[2] + 1e-12), -1, 1)
    scores = (ratios + _CHANGED * (answers[:2, 0] != answers[2, 0])) / (1 + _CHANGED)
    weights = state.weights * ~observation.is_blank
    return weights[:2] * scores, weights[2:, None] * binned(jax.nn.one_hot(answers[:, 0], logits.shape[1]))
