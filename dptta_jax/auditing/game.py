"""The distinguishing game: two short streams differ in one image, and the attacker sees θ after every step."""

import dataclasses
from collections.abc import Callable

import numpy as np

from dptta_jax.adapt.mesh import REPLICATED, mesh_for, place
from dptta_jax.adapt.modes import build_step
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.runner import Runner, put_batch
from dptta_jax.adapt.state import Batching, Hyper
from dptta_jax.experiment.recipe import Recipe
from dptta_jax.methods.records import Method
from dptta_jax.trees import PyTree

BATCH_SIZE = 4  # the guarantee does not depend on it, and a small one buys more runs
_RUNS_AT_ONCE = 1000


@dataclasses.dataclass(frozen=True)
class Game:
    """Two neighbouring streams, and the model that adapts to them.

    Attributes:
        canaries: the two images that may fill the first slot of the first batch.
        background: all other images, [steps, BATCH_SIZE, ...]. The attacker knows them.
        epoch: the steps after which the state is reset, as between the domains of an episodic run.
        view: [adapted values, few] directions along which the attacker looks at θ; None for all of it.
    """

    network: Network
    params: PyTree
    method: Method
    canaries: np.ndarray
    background: np.ndarray
    epoch: int
    view: np.ndarray | None = None


def player(game: Game, recipe: Recipe, runs: int) -> Callable[[np.ndarray, Hyper], np.ndarray]:
    """`play(canary, hyper)` runs the product's own compiled step, each run under a key of the product's drawing.

    It gives what the attacker sees: [runs, steps × directions].
    """
    settings, trials = recipe.settings, min(runs, _RUNS_AT_ONCE)
    batching, mesh = Batching(BATCH_SIZE, BATCH_SIZE), mesh_for([trials], BATCH_SIZE)
    step = build_step(game.network, game.method, settings["mode"], batching, settings["noise"], game.epoch)
    runner, params = Runner(step, mesh, trials, lambda info, _: info.kept), place(game.params, mesh, REPLICATED)

    def play_some(stream: np.ndarray, hypers: Hyper) -> np.ndarray:
        state, seen = runner.init(np.array([recipe.noise_key() for _ in range(trials)])), []
        for number, images in enumerate(stream):
            if number and number % game.epoch == 0:
                state = runner.reset(state, runner.put(np.ones(trials, bool)))
            state, _ = runner.step(state, params, hypers, put_batch(images, np.ones(BATCH_SIZE, bool), mesh))
            moved = runner.get(state.learner.theta).astype(np.float64) - game.network.source
            seen.append(moved if game.view is None else moved @ game.view)
        return np.concatenate(seen, axis=1)

    def play(canary: np.ndarray, hyper: Hyper) -> np.ndarray:
        stream, hypers = game.background.copy(), runner.put_hypers([hyper] * trials)
        stream[0, 0] = canary
        return np.concatenate([play_some(stream, hypers) for _ in range(0, runs, trials)])[:runs]

    return play
