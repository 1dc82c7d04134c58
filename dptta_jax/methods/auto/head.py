"""The phases that correct the head, for a stated class mix."""

import math

import numpy as np

from dptta_jax.methods.inputs import Context, Facts
from dptta_jax.methods.phases import Phase
from dptta_jax.methods.queries import class_means
from dptta_jax.methods.queries.confidence_check import mix_check
from dptta_jax.methods.queries.matching import DOMINANT, match_mix

_ROUNDS, _ROUNDS_AGAIN = (2, 1, 1, 1, 1), (1, 1, 1, 1)  # their parts of the budget
_FEWEST_IMAGES = 48
_AMPLE_NOISE, _MOST_NOISE = 0.015, 0.15  # in a class's share, in one round
_ONLINE_NOISE, _ONLINE_IMAGES = 0.03, 64
_LEAST_SHARE, _CHECK_PART = 0.1, 0.1
_MEANS_SHARE, _MEANS_NOISE, _IMAGES_A_CLASS = 0.35, 0.75, 25  # the noise in a class's mean, in clip norms


def phases(num_classes: int, facts: Facts) -> list[Phase]:
    """None if the images are too few. Their shares add up to what they need, 1 at most."""
    assert facts.class_mix is not None
    sigma, matching, check = facts.noise_multiplier, match_mix(facts.class_mix), mix_check(facts.class_mix)
    # Matching again and again would wear down a model's resistance to a mix that is somewhat wrong.
    afresh = [f"{facts.anatomy.head}.{part}" for part in ("weight", "bias")]
    if facts.online or facts.images is None:
        images = max(_ONLINE_IMAGES, math.ceil(sigma / _ONLINE_NOISE))
        return [
            Phase(matching, _ROUNDS, _LEAST_SHARE, images, "class mix", afresh=afresh),
            Phase(check, 1, _LEAST_SHARE * _CHECK_PART, images, "check of the head"),
        ]
    noise = sigma * math.sqrt(sum(_ROUNDS)) / facts.images  # with the whole budget
    if facts.images < _FEWEST_IMAGES or noise > _MOST_NOISE:
        return []
    share = float(np.clip((noise / _AMPLE_NOISE) ** 2, _LEAST_SHARE, 1 - _CHECK_PART))
    found = [Phase(matching, _ROUNDS, share, name="class mix", afresh=afresh)]
    if _can_have_means(num_classes, facts, facts.images):
        found += [
            Phase(class_means.class_means(), class_means.ROUNDS, _MEANS_SHARE, name="class means", when=_is_shifted),
            Phase(
                matching,
                _ROUNDS_AGAIN,
                share * sum(_ROUNDS_AGAIN) / sum(_ROUNDS),
                name="class mix again",
                when=_is_shifted,
            ),
        ]
    return [*found, Phase(check, 1, _CHECK_PART * sum(phase.share for phase in found), name="check of the head")]


def _is_shifted(context: Context) -> bool:
    """With no shift, a head that was fitted to labels is better than any that is fitted to its own answers."""
    in_the_body = any(report["outcome"] == "kept" for report in context.reports.values())
    return in_the_body or context.reports["class mix"]["evidence"] > 0.9


def _can_have_means(num_classes: int, facts: Facts, images: int) -> bool:
    """Every class must have images enough, by the stated mix: a row that is left as it was loses to the others.

    Beside a dominant class, most images that the others are given are its own, and their means would draw in more.
    """
    assert facts.class_mix is not None
    fewest, features = images * min(facts.class_mix), class_means.features_of(facts.anatomy)
    noise = facts.noise_multiplier * math.sqrt(features / _MEANS_SHARE / class_means.ROUNDS[-1])
    is_balanced = fewest >= _IMAGES_A_CLASS and max(facts.class_mix) <= DOMINANT
    return is_balanced and noise * num_classes / images <= _MEANS_NOISE
