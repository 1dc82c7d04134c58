"""What a program must be like to run on a TPU or a GPU, checked without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

_PRIVATE = ("dptta_jax/privacy/", "dptta_jax/adapt/release.py")


def checked_for_accelerators(program, *arguments):
    """Its text for each platform. It has no float64 and no host traffic, and clips and noises at full precision."""
    traced = program.trace(*arguments)
    for equation in _equations(traced.jaxpr.jaxpr):
        frames = equation.source_info.traceback.frames if equation.source_info.traceback else []
        ours = next((frame.file_name for frame in frames if "/dptta_jax/" in frame.file_name), "")
        if any(part in ours for part in _PRIVATE):
            kinds = {result.aval.dtype for result in equation.outvars}
            assert all(kind == np.float32 for kind in kinds if jnp.issubdtype(kind, jnp.floating)), equation
            if equation.primitive.name == "dot_general":
                assert equation.params["precision"] == (jax.lax.Precision.HIGHEST,) * 2, f"precision in {ours}"
    texts = [traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("tpu", "cuda")]
    for text in texts:
        assert not re.search(r"[<x]f64>", text)
        assert not re.search(r"stablehlo\.(all_gather|all_to_all|collective_|infeed|outfeed|send|recv)|callback", text)
    return texts


def _equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)
