"""Ways to call the transforms that would void the guarantee, or waste it, with no error of their own."""

import difflib
import traceback
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import optax

from dptta_jax.privacy.accounting import NarrowlyPriced
from dptta_jax.privacy.clipping import PyTree
from dptta_jax.privacy.strategies import Strategy

Shapes = tuple[tuple[int, ...], ...]

_ACCUMULATE = "To spread a step over microbatches, add up their dptta_jax.clipped_sum(...) and pass that to update."
_WRAP = "Use dptta_jax.private_optimizer(optimizer, ..., trainable=...), which puts everything in the right order."
MASK_NEEDED = (
    "With expected_batch_size, pass the mask= that poisson_batches gives, or its padding counts as examples. For a "
    "batch with no padding, pass a mask that is all True."
)
NAN_CAUSES = (
    "This private update is NaN, since its guarantee would not hold. Either a traced clip_norm or noise_multiplier is "
    "out of range; or, with expected_batch_size, a clipped_sum had no mask=; or, under check_vma=False, the gradients "
    "differ along an axis that is not in axis_name."
)
NO_KEY_IN_STATE = "This state is from a transform with no key=, so its noise would be public. Use this one's own init."
# These hand the gradients on untouched, and return only what is made from the result.
_SAFE_WRAPPERS = {"chain", "named_chain", "inject_hyperparams", "masked", "partition", "lookahead", "schedule_free"}


def shapes_of(tree: PyTree) -> Shapes:
    return tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(tree))


def check_example_axis(grads: PyTree, params: PyTree, initialised: set[Shapes]) -> None:
    """Without `params`, it goes by the shapes that the transform's `init` has seen."""
    shapes = shapes_of(grads)
    if params is not None:
        wrong = [pair for pair in zip(shapes_of(params), shapes, strict=True) if not pair[1] or pair[1][1:] != pair[0]]
    elif shapes in initialised and not (all(shapes) and tuple(shape[1:] for shape in shapes) in initialised):
        wrong = [(shape, shape) for shape in shapes]
    else:
        return
    if wrong:
        raise ValueError(
            f"A parameter of shape {wrong[0][0]} has a gradient of shape {wrong[0][1]}, with no leading "
            "example axis. Pass per-example gradients: jax.vmap(jax.grad(loss), in_axes=(None, 0))."
        )


def check_pricing(noise_multiplier: Any, strategy: Strategy, expected_batch_size: Any) -> None:
    priced = noise_multiplier if isinstance(noise_multiplier, NarrowlyPriced) else None
    sampled = priced is not None and priced.sampled
    if strategy.decays and (sampled or expected_batch_size is not None):
        raise ValueError(
            "Poisson sampling (expected_batch_size, or a σ for a sampling_rate) is accounted for independent noise "
            "only. Use noise='independent'; or batches in a fixed order, with σ from "
            "noise_multiplier_for(..., max_appearances=epochs, min_separation=steps_per_epoch, steps=steps)."
        )
    if sampled and expected_batch_size is None:
        raise ValueError(
            "This σ is for Poisson sampling, where a batch's size is secret and cannot be the divisor. "
            "Pass expected_batch_size=sampling_rate * num_examples."
        )
    if priced is not None and strategy.decays and strategy not in priced.strategies:
        raise ValueError(
            "This σ was priced for another noise or momentum. Give noise_multiplier_for and clip_and_noise the same."
        )


def check_whole_tree(tree: PyTree) -> None:
    def is_hidden(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if any(map(is_hidden, jax.tree.leaves(tree, is_hidden))):
        raise ValueError(
            "optax.masked or multi_transform hides some parameters from the clipping. Their gradients would pass "
            f"through without noise, or be a second release. {_WRAP}"
        )


def check_keywords(names: Iterable[str]) -> None:
    """Optax has a transform ignore the keywords of others, so a misspelt mask would go unnoticed."""
    if close := difflib.get_close_matches("mask", [name.lower() for name in names], cutoff=0.7):
        raise ValueError(f"update has no keyword {close[0]!r}. Did you mean mask=?")


def check_wrappers() -> None:
    """Called from `init`. Optax tells a transform nothing of what surrounds it, so this looks at who is calling."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("optax.") or module.startswith("optax.tree_utils"):
            continue
        caller = frame.f_code.co_qualname.partition(".")[0]
        if caller == "MultiSteps":
            raise ValueError(f"optax.MultiSteps averages gradients before they are clipped. {_ACCUMULATE}")
        if caller == "apply_if_finite":
            raise ValueError(
                "optax.apply_if_finite around the clipping would let one example cancel a step. A non-finite example "
                "already counts as zero. Wrap only what follows: "
                "private_optimizer(optax.apply_if_finite(optimizer, ...), ...)."
            )
        if caller not in _SAFE_WRAPPERS:
            raise ValueError(f"optax's {caller} would see the gradients before they are clipped. {_WRAP}")
        if _follows_another(caller, frame):
            raise ValueError(
                "The clipping must come first in a chain: a transform before it can mix the examples of a batch. "
                + _WRAP
            )


def _follows_another(caller: str, frame: FrameType) -> bool:
    if caller == "named_chain":
        return bool(frame.f_locals.get("states"))
    chained = frame.f_back.f_locals.get("init_fns", ()) if caller == "chain" and frame.f_back else ()
    return frame.f_code.co_name == "<genexpr>" and frame.f_locals.get("fn") in chained[1:]


def warn_of_noise_per_microbatch() -> None:
    """Called from `init`, likewise."""
    for frame, _ in traceback.walk_stack(None):
        in_optax = frame.f_globals.get("__name__", "").startswith("optax.")
        chained = frame.f_locals.get("init_fns", ()) if in_optax else ()
        if any(isinstance(getattr(init, "__self__", None), optax.MultiSteps) for init in chained):
            warnings.warn(
                "optax.MultiSteps after clip_and_noise gets noise for each of its k microbatches: √k times what one "
                f"batch needs, and each counts as a step. {_ACCUMULATE}",
                stacklevel=3,
            )
            return
