"""`auto`, the recommended recipe."""

import numpy as np

from dptta_jax.errors import UserError
from dptta_jax.methods import equaliser
from dptta_jax.methods.auto.gradient import coarse_to_fine
from dptta_jax.methods.inputs import Facts
from dptta_jax.methods.phases import Phase, Recipe, declare


@declare(version=1, batch_size=16, noise="correlated")
def auto(num_classes: int, facts: Facts) -> Recipe:
    if facts.image and facts.image.dtype != np.uint8 and not facts.has_public_data:
        raise UserError("auto makes up uint8 pixels to measure the model by, and yours differ. Give public_data.")
    fields = {"equaliser": _suits_the_equaliser(facts), "predictions": "online"}
    return Recipe([Phase(coarse_to_fine())], fields)


def _suits_the_equaliser(facts: Facts) -> bool:
    """It needs a wide stem, and to know the model's own kind of image. Synthetic ones stand for ImageNet's."""
    anatomy, image = facts.anatomy, facts.image
    if anatomy.stem is None or image is None:
        return False
    is_imagenet = len(anatomy.tensors[f"{anatomy.head}.bias"]) == 1000 and image.shape[2] == 3
    return equaliser.suits(anatomy.tensors[anatomy.stem].shape, image.shape) and (facts.has_public_data or is_imagenet)
