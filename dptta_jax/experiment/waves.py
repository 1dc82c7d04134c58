"""Groups trials. A wave shares one pass over the images; a cohort within it shares one compiled step."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.sharding import Mesh

from dptta_jax.adapt.fisher import fisher_anchor
from dptta_jax.adapt.mesh import REPLICATED, mesh_for, place
from dptta_jax.adapt.modes import build_step
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.runner import Runner
from dptta_jax.adapt.state import DATA_AXIS
from dptta_jax.data.loader import load_batches
from dptta_jax.experiment import hosts
from dptta_jax.experiment.outputs import summarise, summarise_with_diagnostics
from dptta_jax.experiment.plan import Trial, noise_epochs
from dptta_jax.experiment.task import batching_for, build_method
from dptta_jax.methods.eata import Anchor
from dptta_jax.trees import PyTree

_STATE_COPIES = 32  # of θ: momentum, Δ, noise buffers and a step's temporaries, on the device and in a checkpoint
_OUTPUT_BYTES = 32  # for one image


@dataclasses.dataclass(frozen=True)
class Cohort:
    trials: list[Trial]
    network: Network
    runner: Runner


def split_into_waves(trials: Sequence[Trial]) -> list[list[Trial]]:
    waves = []
    for same_stream in _grouped(trials, lambda trial: (trial.task, trial.stream, trial.settings["data.preprocess"])):
        ordered = [trial for cohort in _grouped(same_stream, step_key) for trial in cohort]
        size = ordered[0].settings["trials_per_wave"] or hosts.from_leader(lambda: _fitting(ordered[0]))  # noqa: B023
        waves += [ordered[start : start + size] for start in range(0, len(ordered), size)]
    return waves


def step_key(trial: Trial) -> Hashable:
    """Equal for trials that can share a compiled step."""
    settings = trial.settings
    method = (settings["method.name"], repr(trial.recipe.method_settings), trial.public, settings["data.preprocess"])
    shape = (trial.task, settings["mode"], settings["batch_size"], settings["microbatch"], settings["diagnostics"])
    noise = (settings["noise"], _horizon(trial), settings["noise_seed"] is None)
    return shape if settings["mode"] == "source" else (*shape, *method, *noise)


class Compiler:
    """Keeps one copy of the frozen weights on the devices, and each compiled step, from wave to wave."""

    def __init__(self) -> None:
        self._placed: tuple[Hashable, PyTree] = (None, None)
        self._runners: dict[Hashable, tuple[Network, Runner]] = {}
        self._anchors: dict[Hashable, Anchor] = {}

    def prepare(self, wave: Sequence[Trial]) -> tuple[Mesh, PyTree, list[Cohort]]:
        groups, model = _grouped(wave, step_key), wave[0].task.model
        mesh = mesh_for([len(group) for group in groups], wave[0].settings["batch_size"])
        if self._placed[0] != (model, mesh):
            self._placed = (None, None)  # frees the last copy before the next is made
            self._placed = ((model, mesh), place(model.params, mesh, REPLICATED))
        return mesh, self._placed[1], [Cohort(group, *self._runner(group, mesh)) for group in groups]

    def _runner(self, group: Sequence[Trial], mesh: Mesh) -> tuple[Network, Runner]:
        trial, key = group[0], (step_key(group[0]), len(group), mesh)
        if key not in self._runners:
            task, settings = trial.task, trial.settings
            network = task.network(build_method(trial.recipe, task.num_classes))
            method = build_method(trial.recipe, task.num_classes, self._anchor(trial, network, mesh))
            batching = batching_for(settings, task.model.layout.inputs.shape)
            step = build_step(network, method, settings["mode"], batching, settings["noise"], _horizon(trial))
            # Where one trial's images do not fill a microbatch, as a small model's on an accelerator, several do.
            together = max(1, batching.microbatch // math.ceil(batching.batch_size / mesh.shape[DATA_AXIS]))
            report = summarise_with_diagnostics if settings["diagnostics"] else summarise
            self._runners[key] = network, Runner(step, mesh, len(group), report, together)
        return self._runners[key]

    def _anchor(self, trial: Trial, network: Network, mesh: Mesh) -> Anchor | None:
        if trial.public is None:
            return None
        key = (trial.public, tuple(network.shapes), trial.settings["data.preprocess"])
        if key not in self._anchors:
            inputs = trial.task.model.layout.inputs
            batches = load_batches(trial.public, inputs, trial.settings["data.preprocess"])
            batching = batching_for(trial.settings, inputs.shape)
            self._anchors[key] = fisher_anchor(network, self._placed[1], batches, batching, mesh)
        return self._anchors[key]


def _grouped(trials: Sequence[Trial], key: Callable[[Trial], Hashable]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return list(groups.values())


def _horizon(trial: Trial) -> int | None:
    """The longest noise epoch, which only correlated noise needs to know."""
    if trial.settings["noise"] != "correlated":
        return None
    return max(epoch.stop - epoch.start for epoch in noise_epochs(trial.stream, trial.settings["setting"]))


def _fitting(trial: Trial) -> int:
    """How many trials fit in a quarter of a device's memory. They take turns, so activations do not add up."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    memory = memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // jax.local_device_count()
    adapted = trial.task.network(build_method(trial.recipe, trial.task.num_classes)).source.nbytes
    return max(1, memory // 4 // (_STATE_COPIES * adapted + _OUTPUT_BYTES * 64 * trial.settings["batch_size"]))
