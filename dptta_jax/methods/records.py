"""What a method is. The split between `Objective` and `Selection` is the privacy boundary."""

import dataclasses
from collections.abc import Callable

import jax
import optax

from dptta_jax.errors import UserError
from dptta_jax.methods.inputs import Anatomy, Example, Public
from dptta_jax.trees import PyTree

Predict = Callable[[jax.Array], jax.Array]
MOMENTUM = 0.9
SGD_WITH_MOMENTUM = optax.trace(MOMENTUM)


def all_norms(depth: float) -> bool:
    return True


def early_norms(depth: float) -> bool:
    """Leaves out a ViT's last quarter of blocks and its final norm."""
    return depth < 0.75


def _moving_average(state: PyTree, mean: PyTree, noise: jax.Array) -> PyTree:
    return optax.incremental_update(mean, state, 0.1)


@dataclasses.dataclass(frozen=True)
class Statistic:
    """A running statistic of the stream. In `dp` it is released with the gradient, under the same draw of noise.

    Attributes:
        measure: `measure(example)` gives one image's arrays. `example.released` is this statistic's own state.
        clip_norm: the norm that each image's arrays are clipped to, in every mode.
        share: its part of the privacy budget μ². The gradient has the rest; without one, the statistics have it all.
        init: `init(public)` gives the first state. None: zeros, shaped like a measure.
        update: `update(state, mean, noise)` takes a batch's mean, in which an empty slot counts as zeros, and the
            standard deviation that independent noise would give it. The default is a moving average at a rate of 0.1.
        fold: `fold(state, anatomy)` gives tensors that replace the model's, by name, in predictions and in exports.
    """

    measure: Callable[[Example], PyTree]
    clip_norm: float = 1.0
    share: float = 0.15
    init: Callable[[Public], PyTree] | None = None
    update: Callable[[PyTree, PyTree, jax.Array], PyTree] = _moving_average
    fold: Callable[[PyTree, Anatomy], dict[str, jax.Array]] | None = None

    def __post_init__(self) -> None:
        if not (0 < self.share <= 1 and 1e-12 <= self.clip_norm <= 1e12):
            raise UserError("A Statistic needs a share above 0 and up to 1, and a clip_norm from 1e-12 to 1e12.")


@dataclasses.dataclass(frozen=True)
class Preconditioner:
    """Spends the clipping norm, and so the noise, on chosen directions of θ.

    Each gradient is preconditioned and given its length before it is clipped, and the update is preconditioned again.

    Attributes:
        apply: `apply(tensors, public, travelled)` is a symmetric linear map of the adapted tensors, by name. It
            should give a move of length 1 an effect of about one nat on the logits, which `learning_rate=auto` assumes.
            `travelled` is η times the steps since the source model, with a head start.
        length: `length(logits)` is that of one image's gradient, from 0 to 1.
    """

    apply: Callable[[dict[str, jax.Array], PyTree, jax.Array], dict[str, jax.Array]]
    length: Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Objective:
    """What to learn from one image, with no memory of raw data. It is all that the private step ever sees.

    Attributes:
        loss: `loss(logits)` for one image, or `loss(logits, probed)` if there is a probe.
        adapts: whether a norm adapts, given its depth in the model from 0 (first block) to 1 (final norm).
        rho: the radius of a sharpness-aware step; 0 for none.
        penalty: `penalty(tensors)` of the adapted tensors by name, or `penalty(tensors, public)` if there is a
            `prepare`. It must depend on public data alone: its gradient is added after clipping and noise.
        probe: `probe(predict, image, logits, key)` asks the model more about the same image. No gradient passes it.
        example_loss: `example_loss(example)`, in place of `loss`, for a method that needs more than the logits.
        optimizer: any optax transform of one flat vector. Its `params` are θ − θ₀, and η scales its output.
        prepare: `prepare(public)` runs once, on public images. Its arrays are `Example.public`.
        statistic: its state is `Example.released`.
        parts: more statistics, which act through their `fold` alone.
        teacher: the decay of a moving average of θ, which `Example.teacher` predicts with. 1 is the source model.
        pull: the share of θ − θ₀ that is taken back after each step. The config's `pull` overrides it.
        tensors: which tensors adapt, written as the config's `adapts`, which overrides it.
        needs_public_data: whether `prepare` must have real images. If not, it gets synthetic ones when none are named.
        preconditioner: reshapes each gradient, and the update.
        guard: whether to go back to the source model, and slow down, when θ has gone bad on synthetic images.
    """

    loss: Callable[..., jax.Array] | None = None
    adapts: Callable[[float], bool] = all_norms
    rho: float = 0.0
    penalty: Callable[..., jax.Array] | None = None
    probe: Callable[[Predict, jax.Array, jax.Array, jax.Array], PyTree] | None = None
    example_loss: Callable[[Example], jax.Array] | None = None
    optimizer: optax.GradientTransformation = SGD_WITH_MOMENTUM
    prepare: Callable[[Public], PyTree] | None = None
    statistic: Statistic | None = None
    parts: tuple[Statistic, ...] = ()
    teacher: float = 1.0
    pull: float = 0.0
    tensors: str = "norms"
    needs_public_data: bool = True
    preconditioner: Preconditioner | None = None
    guard: bool = False

    def __post_init__(self) -> None:
        if self.example_loss and (self.loss or self.probe):
            raise UserError("An Objective with an example_loss has no loss and no probe. Use example.model instead.")
        if not (self.learns or self.statistics):
            raise UserError("An Objective needs a loss, an example_loss or a statistic.")
        if self.learns and sum(statistic.share for statistic in self.statistics) >= 1:
            raise UserError("The statistics' shares leave none of the budget for the gradient. Keep their sum below 1.")
        if not (0 <= self.teacher <= 1 and 0 <= self.pull < 1):
            raise UserError("An Objective's teacher must be from 0 to 1, and its pull from 0 to below 1.")

    @property
    def learns(self) -> bool:
        """Whether there is a gradient."""
        return bool(self.loss or self.example_loss)

    @property
    def statistics(self) -> tuple[Statistic, ...]:
        return (self.statistic, *self.parts) if self.statistic else tuple(self.parts)

    @property
    def reads_public_data(self) -> bool:
        return bool(self.prepare) or self.guard or any(statistic.init for statistic in self.statistics)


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
        weigh: `weigh(memory, logits, kept)` sees a whole batch, and gives a factor for each image's gradient.
    """

    init: Callable[[], PyTree] = lambda: ()
    keep: Callable[[PyTree, jax.Array], jax.Array | bool] = lambda memory, logits: True
    keep_probed: Callable[[PyTree], jax.Array | bool] = lambda probed: True
    observe: Callable[[jax.Array], PyTree] = lambda logits: ()
    update: Callable[[PyTree, PyTree], PyTree] = lambda memory, mean: memory
    collapsed: Callable[[PyTree], jax.Array | bool] = lambda memory: False
    weigh: Callable[[PyTree, jax.Array, jax.Array], jax.Array] | None = None


KEEP_ALL = Selection()


@dataclasses.dataclass(frozen=True)
class Method:
    """A way to adapt. It runs in every mode: `Method(Objective(my_loss))` is a complete one.

    `name` is what an `Adapter` records for it; by default the name of its loss.
    """

    objective: Objective
    selection: Selection = KEEP_ALL
    name: str = ""
