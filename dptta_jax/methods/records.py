"""What a method is. The split between `Objective` and `Selection` is the privacy boundary."""

import dataclasses
from collections.abc import Callable

import jax

from dptta_jax.trees import PyTree

Predict = Callable[[jax.Array], jax.Array]


def all_norms(depth: float) -> bool:
    return True


def early_norms(depth: float) -> bool:
    """Leaves out a ViT's last quarter of blocks and its final norm."""
    return depth < 0.75


@dataclasses.dataclass(frozen=True)
class Objective:
    """What to minimise for one image, with no state. It is all that the private step ever sees.

    Attributes:
        loss: `loss(logits)` for one image, or `loss(logits, probed)` if there is a probe.
        adapts: whether a LayerNorm adapts, given its depth in the model from 0 (first block) to 1 (final norm).
        rho: the radius of a sharpness-aware step; 0 for none.
        penalty: a scalar function of the adapted tensors, by name. It must depend on public data alone: its gradient
            is added after clipping and noise.
        probe: `probe(predict, image, logits, key)` asks the model more about the same image. No gradient passes it.
    """

    loss: Callable[..., jax.Array]
    adapts: Callable[[float], bool] = all_norms
    rho: float = 0.0
    penalty: Callable[[dict[str, jax.Array]], jax.Array] | None = None
    probe: Callable[[Predict, jax.Array, jax.Array, jax.Array], PyTree] | None = None


@dataclasses.dataclass(frozen=True)
class Selection:
    """Filters, and memory of raw data. Never private, so `dp` never uses it.

    Attributes:
        init: `init()` gives the empty memory.
        keep: `keep(memory, logits)` says whether one image is learnt from.
        keep_probed: `keep_probed(probed)` is a second test, on what the objective's probe found.
        observe: `observe(logits)` is what the memory wants to know of one image.
        update: `update(memory, mean)` takes the mean observation of a batch's kept images, if it kept any.
        collapsed: `collapsed(memory)` asks, after a step, for the source state to be restored.
    """

    init: Callable[[], PyTree] = lambda: ()
    keep: Callable[[PyTree, jax.Array], jax.Array | bool] = lambda memory, logits: True
    keep_probed: Callable[[PyTree], jax.Array | bool] = lambda probed: True
    observe: Callable[[jax.Array], PyTree] = lambda logits: ()
    update: Callable[[PyTree, PyTree], PyTree] = lambda memory, mean: memory
    collapsed: Callable[[PyTree], jax.Array | bool] = lambda memory: False


KEEP_ALL = Selection()


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to adapt. It runs in every mode: `Method(Objective(my_loss))` is a complete one."""

    objective: Objective
    selection: Selection = KEEP_ALL
