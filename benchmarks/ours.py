"""Our side of the benchmark: the product's own step, set up as the commands set it up."""

import time

import jax
import numpy as np
from dptta_jax.running.task import batching_for
from worker import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, Case, Side, serve

from dptta_jax.adapt.mesh import REPLICATED, mesh_for, place
from dptta_jax.adapt.modes import build_step
from dptta_jax.adapt.network import Network
from dptta_jax.adapt.runner import Runner, put_batch
from dptta_jax.adapt.state import Hyper
from dptta_jax.cli.process import set_up_process
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.loading import load_model
from dptta_jax.privacy.keys import secret_key

# Only the entropy filter rejects images, and the augmentation is the one that both sides can make alike.
_DEYO = {"augmentation": "occlusion", "plpd_threshold": -1.0}
_SETTINGS = {"eata": {"fisher_alpha": 0.0, "redundancy_threshold": 2.0}, "deyo": _DEYO, "deyo_come": _DEYO}


def prepare(case: Case) -> Side:
    model, images = load_model(case.folder, case.dtype), case.images()
    method, predict = METHODS[case.method](1000, **_SETTINGS.get(case.method, {})), model.predictor()
    names = model.norm_names(method.objective.adapts)
    network = Network.of(lambda params, x: case.logit_scale * predict(params, x).logits, model.params, names)
    mesh, batching = mesh_for([1], case.batch_size), batching_for(case._asdict(), images.shape[1:])
    runner = Runner(build_step(network, method, case.mode, batching, case.noise), mesh)
    params, real = place(model.params, mesh, REPLICATED), np.ones(case.batch_size, bool)
    state = runner.init(secret_key()[None])
    hypers = runner.put_hypers([Hyper(LEARNING_RATE, CLIP_NORM, NOISE_MULTIPLIER, 0)])
    start = time.perf_counter()
    compiled = runner.step.lower(state, params, hypers, put_batch(images, real, mesh)).compile()
    seconds = time.perf_counter() - start

    def turn() -> int:
        nonlocal state
        for _ in range(case.steps_a_turn):
            state, info = compiled(state, params, hypers, put_batch(images, real, mesh))
        jax.block_until_ready(state)
        return int(np.asarray(info.kept)[0].sum())  # spare devices repeat the trial

    def device_peak_mb() -> float | None:
        stats = jax.local_devices()[0].memory_stats()
        return stats["peak_bytes_in_use"] / 2**20 if stats else None

    return Side(turn, lambda: network.tensors(runner.get(state.learner.last_update)[0]), device_peak_mb, seconds)


if __name__ == "__main__":
    set_up_process()
    jax.config.update("jax_enable_compilation_cache", False)
    serve(prepare)
