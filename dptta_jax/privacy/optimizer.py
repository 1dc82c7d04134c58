"""Any optax optimizer, made private: the clipping, the noise and the frozen parameters, in their one right order."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from dptta_jax.privacy import devices, misuse
from dptta_jax.privacy.checks import whole_count
from dptta_jax.privacy.clipping import ClippedSum, PyTree, clipped_sum
from dptta_jax.privacy.transforms import clip_and_noise


class PrivateOptimizer(optax.GradientTransformationExtraArgs):
    """An optax optimizer that also computes the gradients which its `update` takes."""

    clip_norm: ArrayLike
    trainable: PyTree
    sampled: bool

    def clipped_grad(
        self, loss: Callable[..., jax.Array], microbatch_size: int | None = None
    ) -> Callable[..., ClippedSum]:
        """As `jax.grad`, for a `loss(params, *example)` of ONE example.

        The result is called as `(params, *batch, mask=None)`, and gives the sum of the clipped gradients. With
        `microbatch_size`, each device holds the gradients of only so many examples at a time.
        """
        size = None if microbatch_size is None else whole_count("microbatch_size", microbatch_size)

        def summed(params: PyTree, *batch: PyTree, mask: ArrayLike | None = None) -> ClippedSum:
            if self.sampled and mask is None:
                raise ValueError(misuse.MASK_NEEDED)
            flags = _flags(self.trainable, params)
            # Under shard_map, jax.grad would otherwise sum across devices before the clipping.
            trained = devices.varying_like(_select(flags, params), batch)
            grad = jax.grad(lambda trained, example: loss(_merge(flags, trained, params), *example))

            def add(total: ClippedSum, part: PyTree) -> tuple[ClippedSum, None]:
                return total + clipped_sum(jax.vmap(grad, (None, 0))(trained, part[0]), self.clip_norm, part[1]), None

            if size is None:
                return add(ClippedSum.zeros_like(trained), (batch, mask))[0]
            parts = jax.tree.map(lambda array: _split(array, size), (batch, mask))
            return jax.lax.scan(add, ClippedSum.zeros_like(trained), parts)[0]

        return summed


def private_optimizer(
    optimizer: optax.GradientTransformation,
    clip_norm: ArrayLike,
    noise_multiplier: ArrayLike,
    *,
    trainable: PyTree | Callable[[PyTree], PyTree] = True,
    noise: str = "independent",
    steps: int | None = None,
    momentum: float = 0.0,
    expected_batch_size: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    key: Any = None,
) -> PrivateOptimizer:
    """`optimizer`, fed with the clipped and noised mean gradient of the trainable parameters, and with nothing else.

    `update` takes the result of `clipped_grad`, or per-example gradients with an optional `mask=`. The guarantee and
    the other arguments are those of `clip_and_noise`.

    >>> import jax.numpy as jnp
    >>> tx = private_optimizer(optax.adam(1e-3), clip_norm=1.0, noise_multiplier=1.1, trainable={"w": True, "b": False})
    >>> params = {"w": jnp.zeros(3), "b": jnp.zeros(())}
    >>> grads = tx.clipped_grad(lambda params, x: params["w"] @ x + params["b"])(params, jnp.ones((64, 3)))
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> updates["w"].shape, float(updates["b"])
    ((3,), 0.0)

    Args:
        trainable: True or False for each parameter, or for each subtree; or a function that makes those from the
            parameters. A frozen one does not count in the clipped norm, and its update is zero.
    """
    options: dict[str, Any] = {"steps": steps, "momentum": momentum, "expected_batch_size": expected_batch_size}
    chain = optax.chain(
        clip_and_noise(clip_norm, noise_multiplier, key, noise, axis_name=axis_name, **options),
        optax.stateless(_in_dtype_of),  # so that the optimizer's state keeps its dtype
        optimizer,
    )

    def init(params: PyTree) -> optax.OptState:
        return chain.init(_select(_flags(trainable, params), params))

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, *, mask: ArrayLike | None = None, **others: Any
    ) -> tuple[PyTree, optax.OptState]:
        if others:
            raise ValueError(
                f"update takes mask= and no other keyword, but got {', '.join(others)}. A value such as the loss "
                "would reach the optimizer without noise."
            )
        if params is None and trainable is not True:
            raise ValueError("With trainable, update needs the parameters: update(grads, state, params).")
        flags = _flags(trainable, params)
        if isinstance(updates, ClippedSum):
            updates = ClippedSum(_select(flags, updates.total), updates.slots, updates.clip_norm, updates.unmasked)
        else:
            updates = _select(flags, updates)
        updates, state = chain.update(updates, state, _select(flags, params), mask=mask)
        return _merge(flags, updates, optax.tree.zeros_like(params)), state

    private = PrivateOptimizer(init, update)
    private.clip_norm, private.trainable, private.sampled = clip_norm, trainable, expected_batch_size is not None
    return private


def _flags(trainable: Any, params: PyTree) -> PyTree:
    if not jax.tree.leaves(params):  # optax.tree_map_params passes a placeholder
        return True
    is_function = callable(trainable) and jax.tree_util.all_leaves([trainable])  # a module of flags is callable too
    flags = trainable(params) if is_function else trainable
    leaves = jax.tree.leaves(flags)
    if not all(isinstance(leaf, bool | np.bool_) for leaf in leaves) or not any(leaves):
        raise ValueError("trainable must hold True or False for each parameter or subtree, and at least one True.")
    return flags


def _select(flags: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda flag, part: part if flag else None, flags, tree)


def _merge(flags: PyTree, trained: PyTree, frozen: PyTree) -> PyTree:
    return jax.tree.map(lambda flag, first, second: first if flag else second, flags, trained, frozen)


def _in_dtype_of(updates: PyTree, params: PyTree) -> PyTree:
    return updates if params is None else optax.tree.cast_like(updates, params)


def _split(array: jax.Array, size: int) -> jax.Array:
    if len(array) % size:
        raise ValueError(f"microbatch_size={size} does not divide a batch of {len(array)}. Pad the batch, and mask it.")
    return array.reshape(len(array) // size, size, *array.shape[1:])
