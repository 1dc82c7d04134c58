"""What a wave's trials take from its checkpoint."""

from collections.abc import Sequence

from dptta_jax.running import hosts
from dptta_jax.running.trial import Trial
from dptta_jax.storage import checkpoint
from dptta_jax.storage.checkpoint import Leaves, Progress
from dptta_jax.storage.workdir import Workdir


def usable_leaves(
    wave: Sequence[Trial], workdir: Workdir, progress: Progress, platform: str, like: Sequence[Leaves]
) -> list[Leaves]:
    """Each trial's. Where they lack `noise.*`, its fresh key starts a new noise epoch."""

    def usable(trial: Trial, leaves: Leaves) -> Leaves:
        # A secret key may be used again only for an exact replay. A seeded run has no secret, and keeps its noise so
        # that its result does not depend on the devices.
        is_replay = platform == progress.platform or trial.config.noise_seed is not None
        return {name: leaf for name, leaf in leaves.items() if is_replay or not name.startswith("noise.")}

    return list(map(usable, wave, hosts.from_leader(lambda: checkpoint.restore(workdir, progress, like))))


def stored_leaves(leaves: Leaves) -> Leaves:
    """Without the empty ones, which Orbax refuses."""
    return {name: leaf for name, leaf in leaves.items() if leaf.size}
