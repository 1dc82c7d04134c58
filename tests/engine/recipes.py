"""Recipes as a user would write them, for the tiny model. `RELEASES` collects what their queries are told."""

import jax
import jax.numpy as jnp
import numpy as np

from dptta_jax import Objective, Phase, Query, Recipe, declare
from dptta_jax.methods.entropies import entropy

RELEASES = []
TENT = Objective(entropy)


def _noted(state, release, context):
    RELEASES.append(release)
    return release.mean


def _colour(state, observation):
    return observation.image.mean((0, 1)) / 220


def _chances(state, observation):
    return jax.nn.softmax(observation.output.logits)


def _gain(state, observation):
    return jnp.tanh(entropy(observation.kept_output.logits) - entropy(observation.output.logits))


def _against_the_mix(mix, context):
    return {"head.bias": context.candidate["head.bias"] - mix}


def _brightened(colour, context):
    return {"patch_embed.proj.bias": context.candidate["patch_embed.proj.bias"] + colour.mean()}


COLOUR = Query(_colour, _noted)
MIX = Query(_chances, _noted, propose=_against_the_mix, report=lambda mix: {"note": "It counted.", "mix": mix})


def check(keep):
    return Phase(Query(_gain, _noted, keep=lambda gain: keep), name="check")


def colour(num_classes, rounds=1, images=None):
    return Recipe([Phase(COLOUR, rounds, images=images)])


def mix(num_classes, keep=True):
    return Recipe([Phase(MIX, 3, name="mix"), check(keep)])


def everything(num_classes, keep=True):
    stem = Phase(Query(_colour, _noted, propose=_brightened), 2, images=8, name="stem")
    return Recipe([stem, Phase(TENT, 2, share=3, images=16), check(keep), Phase(MIX, images=8, name="mix")])


@declare(version=2, batch_size=4)
def versioned(num_classes, facts):
    return Recipe([Phase(MIX, facts.version, name="mix")], notes=[f"It has {facts.images} images."])


def statistics(num_classes, facts):
    layer = next(iter(facts.anatomy.batch_norms()))

    def measure(state, observation):
        return observation.norm_inputs()[layer].mean((0, 1))

    return Recipe([Phase(Query(measure, propose=lambda mean, _: {f"{layer}.running_mean": mean}, clip_norm=1e3))])


def broken(num_classes, fault):
    faults = {
        "measure": {"measure": lambda state, observation: observation.label},
        "update": {"update": lambda *_: np.zeros(7)},
        "propose": {"propose": lambda *_: {"head.bias": np.zeros(7)}},
    }
    return Recipe([Phase(Query(**{"measure": _colour} | faults[fault]))])
