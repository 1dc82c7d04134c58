"""A file for each architecture. Its `ARCHITECTURE` record is all that the rest of the package knows of it."""

from dptta_jax.models.architectures import convnext, deit, densenet, dinov2, efficientnet, mobilenet, resnet, swin, vit

_FILES = (vit, deit, dinov2, swin, convnext, resnet, densenet, mobilenet, efficientnet)
ARCHITECTURES = tuple(module.ARCHITECTURE for module in _FILES)
