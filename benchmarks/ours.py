"""Our side of the benchmark: the product's own step, set up as the commands set it up."""

import dataclasses
import time

import jax
import numpy as np
from worker import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, Case, Side, serve

from dptta_jax.adapt.runner import Runner
from dptta_jax.adapt.state import Hyper
from dptta_jax.build import build_step
from dptta_jax.classifier import Classifier
from dptta_jax.cli.process import set_up_process
from dptta_jax.config.schema import Config
from dptta_jax.devices.mesh import REPLICATED, mesh_for, place
from dptta_jax.devices.programs import compile_predict, put_batch
from dptta_jax.methods.auto.gradient import coarse_to_fine
from dptta_jax.methods.registry import METHODS
from dptta_jax.models.loading import load_model
from dptta_jax.output import Output
from dptta_jax.privacy.keys import secret_key
from dptta_jax.trees import PyTree

# Only the entropy filter rejects images, and the augmentation is the one that both sides can make alike.
_DEYO = {"augmentation": "occlusion", "plpd_threshold": -1.0}
_SETTINGS = {"eata": {"fisher_alpha": 0.0, "redundancy_threshold": 2.0}, "deyo": _DEYO, "deyo_come": _DEYO}


def prepare(case: Case) -> Side:
    source, images = Classifier.of(load_model(case.folder, case.dtype)), case.images()

    def predict(params: PyTree, pixels: jax.Array) -> Output:
        output = source.predict(params, pixels)
        return output._replace(logits=case.logit_scale * output.logits)

    fields = {name: getattr(case, name) for name in ("mode", "noise", "batch_size", "dtype", "microbatch")}
    own = _SETTINGS.get(case.method, {})
    method = coarse_to_fine() if case.method == "auto" else METHODS[case.method](source.num_classes, **own)
    mesh = mesh_for([1], case.batch_size)
    params, real = place(source.params, mesh, REPLICATED), np.ones(case.batch_size, bool)
    built = build_step(dataclasses.replace(source, predict=predict), Config().updated(fields), method, mesh, params)
    runner, network = Runner(built.step, mesh), built.adaptation.network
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
        return int(runner.get(info.kept).sum())

    predictions = compile_predict(
        lambda params, image: predict(params, image[None]).logits[0], built.batching.microbatch, mesh
    )

    def forward() -> int:
        jax.block_until_ready(
            [predictions(params, put_batch(images, real, mesh).images) for _ in range(case.steps_a_turn)]
        )
        return case.batch_size

    def device_peak_mb() -> float | None:
        stats = jax.local_devices()[0].memory_stats()
        return stats["peak_bytes_in_use"] / 2**20 if stats else None

    return Side(
        turn, lambda: network.tensors(runner.get(state.learner.last_update)[0]), device_peak_mb, seconds, forward
    )


if __name__ == "__main__":
    set_up_process()
    jax.config.update("jax_enable_compilation_cache", False)
    serve(prepare)
