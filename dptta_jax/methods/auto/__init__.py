"""`auto`, the recommended recipe. It adapts the model's body, and then its head if the class mix is stated.

The body has BatchNorm's statistics measured, or else takes gradient steps. Each part is followed by a check. Which
parts run, and on what share of the budget, follows from public facts alone.
"""

import dataclasses
import itertools
import math

import numpy as np

from dptta_jax.errors import UserError
from dptta_jax.methods.auto import body, head
from dptta_jax.methods.auto.gradient import MANY_CLASSES, coarse_to_fine
from dptta_jax.methods.inputs import Facts
from dptta_jax.methods.phases import Phase, Recipe, declare

_MOST_FOR_THE_HEAD = 0.7  # of the budget


@declare(version=2, batch_size=16, noise="correlated")
def auto(num_classes: int, facts: Facts) -> Recipe:
    if facts.image and facts.image.dtype != np.uint8 and not facts.has_public_data:
        raise UserError("auto can make test images only of uint8, and yours are of another type. Give public_data.")
    fields = {"equaliser": body.suits_the_equaliser(facts)}
    if facts.version == 1:
        return Recipe([Phase(coarse_to_fine())], fields | {"predictions": "online"})
    if phases := _phases(num_classes, facts):
        return Recipe(phases, fields)
    return Recipe([], notes=[_too_few(num_classes, facts)])


def _phases(num_classes: int, facts: Facts) -> list[Phase]:
    if facts.class_mix is None:
        return body.phases(num_classes, facts, 1.0)
    of_head = head.phases(num_classes, facts)
    needed = sum(phase.share for phase in of_head)
    if facts.online or needed <= _MOST_FOR_THE_HEAD:
        return body.phases(num_classes, facts, 1 - needed) + of_head
    # If matching the mix alone is short of budget, then among few classes it gains more for it than gradient steps do.
    is_worth_it = facts.anatomy.batch_norms() or num_classes >= MANY_CLASSES or of_head[0].share <= _MOST_FOR_THE_HEAD
    of_body = body.phases(num_classes, facts, 0.5) if is_worth_it else []
    return of_body + [dataclasses.replace(phase, share=0.5 * phase.share / needed) for phase in of_head]


def _too_few(num_classes: int, facts: Facts) -> str:
    assert facts.images is not None
    counts = (math.ceil(10 ** (step / 24)) for step in itertools.count(math.ceil(24 * math.log10(facts.images + 1))))
    rounded = (int(float(f"{count:.2g}")) for count in counts)
    needed = next(count for count in rounded if _phases(num_classes, dataclasses.replace(facts, images=count)))
    fewer = " A stated class_mix may need fewer." * (facts.class_mix is None)
    return (
        f"{facts.images:,} images are too few to adapt safely at this ε, so the model is left as it is. "
        f"That takes about {needed:,} images." + fewer * (needed > body.FEWEST_IMAGES + 10)
    )
