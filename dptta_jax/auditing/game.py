"""The distinguishing game: two short streams differ in one image, and the attacker sees all that is released."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from dptta_jax.adapt.adaptation import Prepared
from dptta_jax.adapt.runner import Runner
from dptta_jax.adapt.state import Hyper
from dptta_jax.build import build_step
from dptta_jax.calibration.public import Batches
from dptta_jax.classifier import Classifier
from dptta_jax.config.recipe import ResolvedRecipe
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.devices.programs import put_batch
from dptta_jax.methods.records import Method

BATCH_SIZE = 4  # the guarantee does not depend on it, and a small one buys more runs
_RUNS_AT_ONCE = 1000


@dataclasses.dataclass(frozen=True)
class Game:
    """Two neighbouring streams, and the model that adapts to them.

    Attributes:
        canaries: the two images that may fill the first slot of the first batch.
        background: all other images, [steps, BATCH_SIZE, ...]. The attacker knows them.
        epoch: the steps after which the state is reset, as between the domains of an episodic run.
        view: [values, few] directions along which the attacker looks at θ and the statistics; None for all.
    """

    classifier: Classifier
    method: Method
    canaries: np.ndarray
    background: np.ndarray
    epoch: int
    view: np.ndarray | None = None
    public: Batches | Prepared | None = None


def player(game: Game, recipe: ResolvedRecipe, runs: int) -> Callable[[np.ndarray, Hyper], np.ndarray]:
    """`play(canary, hyper)` runs the product's own compiled step, each run under a key of the product's drawing.

    It gives what the attacker sees: [runs, steps × directions].
    """
    trials = min(runs, _RUNS_AT_ONCE)
    mesh, config = mesh_for([trials], BATCH_SIZE), recipe.config
    config = config.updated({"batch_size": BATCH_SIZE, "microbatch": BATCH_SIZE})
    config = config if game.classifier.model else config.updated({"backward_tokens": None})
    params = place(game.classifier.params, mesh, REPLICATED)
    step = build_step(game.classifier, config, game.method, mesh, params, public=game.public, steps=game.epoch).step
    runner = Runner(step, mesh, trials, lambda info, _: info.kept, together=1 if game.classifier.model else trials)

    def play_some(stream: np.ndarray, hypers: Hyper) -> np.ndarray:
        state, seen = runner.init(np.array([recipe.noise_key() for _ in range(trials)])), []
        for number, images in enumerate(stream):
            if number and number % game.epoch == 0:
                state = runner.reset(state, runner.put(np.ones(trials, bool)))
            state, _ = runner.step(state, params, hypers, put_batch(images, np.ones(BATCH_SIZE, bool), mesh))
            leaves = jax.tree.leaves(runner.get((state.learner.theta, state.learner.released)))
            moved = np.concatenate([leaf.reshape(trials, -1) for leaf in leaves], axis=1, dtype=np.float64)
            seen.append(moved if game.view is None else moved @ game.view)
        return np.concatenate(seen, axis=1)

    def play(canary: np.ndarray, hyper: Hyper) -> np.ndarray:
        stream, hypers = game.background.copy(), runner.put_hypers([hyper] * trials)
        stream[0, 0] = canary
        return np.concatenate([play_some(stream, hypers) for _ in range(0, runs, trials)])[:runs]

    return play
