"""A file for each architecture. Its `ARCHITECTURE` record is all that the rest of the package knows of it."""

from dptta_jax.models.architectures import convnext, deit, dinov2, resnet, swin, vit

ARCHITECTURES = tuple(module.ARCHITECTURE for module in (vit, deit, dinov2, swin, convnext, resnet))
