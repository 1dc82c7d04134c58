"""Eight CPU devices, quick compilation, no network, and the small files that many tests share.

With JAX_PLATFORMS=cuda the tests run on the GPU, but for those that need more devices than it has.
"""

import functools
import gc
import importlib.metadata
import os
import tempfile
from pathlib import Path

import pytest

_QUICK_COMPILATION = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_opt_preset=FAST_COMPILE"
    # It halves the time. Later versions abort on it, as an unknown flag.
    + " --xla_cpu_use_fusion_emitters=false"
    * importlib.metadata.version("jaxlib").startswith("0.10.")
)
# Set in the environment, so that pytest's workers and the commands that tests start inherit them.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ |= {
        "JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS") or "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_NUM_CPU_DEVICES": "8",
        "JAX_COMPILATION_CACHE_DIR": os.environ.get("JAX_COMPILATION_CACHE_DIR") or _cache.name,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": _QUICK_COMPILATION,
        "HF_HUB_OFFLINE": "1",
    }
gc.set_threshold(50_000, 20, 100)  # tracing makes many small objects, and collecting them often is slow

import hypothesis  # noqa: E402

from dptta_jax.classifier import Classifier  # noqa: E402
from dptta_jax.running import job, plan  # noqa: E402
from tests import helpers  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python would each look through all that has been compiled, several times, on exit


@pytest.fixture(scope="session", autouse=True)
def compiled_once():
    """All the jobs of a session share their models and compiled steps, as the waves of one job do."""
    load_model, loaded = plan.load_model, {}

    def load_once(name, *options):
        files = sorted(Path(name).glob("*.*")) if Path(name).is_dir() else []
        key = (name, *options, *((file.absolute(), hash(file.read_bytes())) for file in files))
        return loaded.get(key) or loaded.setdefault(key, load_model(name, *options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "load_model", load_once)
        patch.setattr(Classifier, "of", functools.cache(Classifier.of))
        patch.setattr(job, "Compiler", functools.cache(job.Compiler))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A one-block ViT for 16-pixel images, whose classes are ant, bee, cat and dog."""
    return helpers.write_timm_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """Shaped like ImageNet-C: two corruptions of 20 photos, at severities 1 and 2."""
    root = tmp_path_factory.mktemp("tree")
    for seed, folder in enumerate(["gaussian_noise/1", "gaussian_noise/2", "fog/1", "fog/2"]):
        helpers.write_class_folders(root / folder, 20, seed)
    return root


@pytest.fixture(scope="session")
def tiny(tiny_model, tree):
    """The fields of a run of six steps, the last of each domain partial."""
    steps = {"batch_size": 8, "learning_rate": 0.05, "clip_norm": 1.0}
    return {"model": tiny_model, "data.source": tree, "data.severity": 2} | steps
