"""How θ answers one update, under an objective's optimizer and pull. The noise strategy is chosen from this alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dptta_jax.errors import UserError, first_line
from dptta_jax.methods.records import MOMENTUM, SGD_WITH_MOMENTUM, Objective
from dptta_jax.privacy.fitting import fitted_strategy
from dptta_jax.privacy.strategies import Strategy
from dptta_jax.trees import PyTree

_STEPS_WATCHED, _STEPS_TO_SETTLE = 24, 1000


@dataclasses.dataclass(frozen=True)
class Dynamics:
    momentum: float = MOMENTUM
    pull: float = 0.0
    downhill: bool = False  # the optimizer negates its input itself, as `optax.adam` does and `scale_by_adam` does not

    def strategy(self, noise: str, steps: int | None) -> Strategy:
        return fitted_strategy(noise, self.momentum, self.pull, steps)

    def piled_up_noise(self, noise: str, steps: int, horizon: int | None) -> float:
        """The RMS noise in θ over `steps` steps of a noise epoch of `horizon`, in units of η·C·σ / B."""
        strategy = self.strategy(noise, horizon)
        scaled = strategy.column_norm(horizon) / strategy.column_norm(steps)
        return scaled * strategy.piled_up_noise(steps, self.momentum, self.pull) / (1 - self.momentum)


def dynamics_of(objective: Objective) -> Dynamics:
    if not objective.learns:
        return Dynamics(0.0)
    measured = Dynamics() if objective.optimizer is SGD_WITH_MOMENTUM else _measured(objective.optimizer)
    return dataclasses.replace(measured, pull=objective.pull)


def steady_gain(objective: Objective, size: float) -> float:
    """The optimizer's output over its input, once it is used to inputs of this size in each value."""
    if objective.optimizer is SGD_WITH_MOMENTUM:
        return 1 / (1 - MOMENTUM)
    zero = jnp.zeros((2,), jnp.float32)

    def update(state: PyTree, _: None) -> tuple[PyTree, jax.Array]:
        output, state = objective.optimizer.update(zero + size, state, zero)
        return state, jnp.abs(output).mean()

    return float(jax.lax.scan(update, objective.optimizer.init(zero), length=_STEPS_TO_SETTLE)[1].max()) / size or 1.0


@functools.lru_cache(maxsize=64)
def _measured(optimizer: optax.GradientTransformation) -> Dynamics:
    """Gives the optimizer one gradient and then none, and sees how its output dies away. For its sign it gets a
    steady gradient too, since a warm-up may hide the first.
    """
    zero = jnp.zeros((2,), jnp.float32)

    def outputs(gradients: PyTree) -> jax.Array:
        def update(state: PyTree, gradient: jax.Array) -> tuple[PyTree, jax.Array]:
            output, state = optimizer.update(zero + gradient, state, zero)
            return state, output.mean()

        return jax.lax.scan(update, optimizer.init(zero), gradients)[1]

    gradients = np.array([np.eye(_STEPS_WATCHED)[0], np.ones(_STEPS_WATCHED)], np.float32)
    try:
        impulse, steady = np.asarray(jax.jit(jax.vmap(outputs))(gradients))
    except Exception as error:  # it is the user's own code
        raise UserError(f"The method's optimizer fails on a flat vector: {first_line(error)}") from error
    momentum = float(impulse[-1] / impulse[-2]) if impulse[-2] else 0.0
    return Dynamics(round(float(np.clip(np.nan_to_num(momentum), 0, 0.99)), 2), downhill=bool(steady.sum() < 0))
