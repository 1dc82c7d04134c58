"""The states that a wave starts from: fresh ones, or its checkpoint's."""

from collections.abc import Sequence

import jax
import numpy as np

from dptta_jax.running import hosts
from dptta_jax.running.waves import Cohort
from dptta_jax.storage import checkpoint
from dptta_jax.storage.checkpoint import Leaves, Progress
from dptta_jax.storage.workdir import Workdir
from dptta_jax.trees import PyTree, map_named, named_leaves


def starting_states(cohorts: Sequence[Cohort], workdir: Workdir, progress: Progress, platform: str) -> list[PyTree]:
    # One host draws the keys, so that all add the same noise.
    keys = hosts.from_leader(lambda: [[t.recipe.noise_key(progress.step) for t in cohort.trials] for cohort in cohorts])
    fresh = [cohort.runner.init(np.array(key)) for cohort, key in zip(cohorts, keys, strict=True)]
    if not progress.step:
        return fresh
    starts = [cohort.runner.get(state) for cohort, state in zip(cohorts, fresh, strict=True)]
    names = [list(stored_leaves(start)) for cohort, start in zip(cohorts, starts, strict=True) for _ in cohort.trials]
    saved = iter(hosts.from_leader(lambda: checkpoint.restore(workdir, progress, names)))

    def resumed(cohort: Cohort, start: PyTree) -> PyTree:
        rows = []
        for row, trial in enumerate(cohort.trials):
            leaves = next(saved)
            # A secret key may be used again only for an exact replay; anything else starts a new noise epoch. A seeded
            # run has no secret, and keeps its noise so that its result does not depend on the devices.
            if progress.sha256 is None or (platform != progress.platform and trial.config.noise_seed is None):
                leaves = {name: leaf for name, leaf in leaves.items() if not name.startswith("noise.")}
            rows.append(map_named(leaves.get, jax.tree.map(lambda leaf: leaf[row], start)))  # noqa: B023
        return cohort.runner.put(jax.tree.map(lambda *leaves: np.stack(leaves), *rows))

    return list(map(resumed, cohorts, starts))


def stored_leaves(state: PyTree) -> Leaves:
    """Without the empty ones, which Orbax refuses."""
    return {name: leaf for name, leaf in named_leaves(state).items() if leaf.size}
