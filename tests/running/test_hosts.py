"""Two real processes on 127.0.0.1, with cluster detection off."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

from dptta_jax.devices.mesh import mesh_for
from tests import helpers


def launch(workdir, job, *options):
    launcher = [sys.executable, helpers.ROOT / "launch/local.py", f"--workdir={workdir}", *options, "--", *job]
    # With a limit on collectives, a deadlock fails the test and does not hang it.
    flags = f"{os.environ['XLA_FLAGS']} --xla_cpu_collective_timeout_seconds=120"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_COMPILATION_CACHE_DIR": str(workdir.parent / "cache")}
    return subprocess.Popen(launcher, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def signal_second_host_after(launcher, path, number):
    while not path.exists():
        assert launcher.poll() is None, launcher.stdout.read()
        time.sleep(0.01)
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    [second] = [pid for pid in children if b"--process_id=1" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(int(second), number)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the launcher's children in /proc")
def test_a_sweep_on_two_hosts_survives_a_preemption_and_a_kill_and_equals_one_process(tmp_path, tiny):
    fields, grid = (
        tiny | {"noise_seed": 0, "export_model": True, "data.rounds": 25, "learning_rate": 0.002},
        {"epsilon": "5,10,20"},
    )
    fields["check_data"] = helpers.write_class_folders(tmp_path / "check", 10, seed=7)
    job = ["sweep", "--config=tent", *helpers.flags(fields), "--grid.epsilon=5,10,20", "--config.checkpoint_seconds=0"]
    workdir = tmp_path / "two"

    with launch(workdir, job) as launcher:
        signal_second_host_after(launcher, workdir / "checkpoint/progress.json", signal.SIGTERM)
        output = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 143 and output.count("Stopped and saved") == 2, output

    saved = max(int(path.stem) for path in workdir.glob("checkpoint/outputs/*.npz"))
    with launch(workdir, job, "--restarts=1") as launcher:
        signal_second_host_after(launcher, workdir / f"checkpoint/outputs/{saved + 32}.npz", signal.SIGKILL)
        output = launcher.communicate(timeout=300)[0]
    first, second = map(int, re.findall(r"Resuming at step (\d+)", output))
    assert launcher.returncode == 0 and 0 < first < second, output
    assert not list(tmp_path.glob("cache/*")), "only the first host could load these, which hangs JAX 0.12"

    for one in helpers.run_sweep(tmp_path / "one", fields, grid):
        helpers.assert_same_run(one, workdir / "trials" / one.name, 1e-4)
        found = helpers.results(workdir / "trials" / one.name)
        assert found["devices"]["hosts"] == 2 and found["comparison"]["images"] == 10
        assert found["comparison"]["by_class"] == helpers.results(one)["comparison"]["by_class"]


def test_rule_3_hosts_share_one_secret_key_in_steps_and_in_rounds(tmp_path, tiny):
    """Each host's own copy of the model must be the same: with two keys, each would be a release of its own."""
    program = f"""
import jax, numpy as np
from dptta_jax import sweep
from dptta_jax.adapt.runner import Runner
from dptta_jax.cli.process import run_command
from dptta_jax.running.phased import PhasedDriver
get, adapted = Runner.get, PhasedDriver.adapted
def spy_on_steps(self, tree):
    if hasattr(tree, "theta"):
        np.save("{tmp_path}/steps" + str(jax.process_index()), tree.theta.addressable_data(0))
    return get(self, tree)
def spy_on_rounds(self):
    [found] = adapted(self)
    np.save("{tmp_path}/rounds" + str(jax.process_index()), np.concatenate(list(found.tensors.values())))
    return [found]
Runner.get, PhasedDriver.adapted = spy_on_steps, spy_on_rounds
run_command(sweep.main)
"""
    shared = ["--config=tent", *helpers.flags(tiny | {"setting": "episodic"}), f"--workdir={tmp_path}/run"]
    shared += ["--grid.method.name=tent,tests.engine.recipes:everything", "--num_processes=2"]
    address = f"--coordinator=127.0.0.1:{helpers.free_port()}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(helpers.ROOT)}
    hosts = [
        subprocess.Popen([sys.executable, "-c", program, *shared, address, f"--process_id={n}"], env=environment)
        for n in (0, 1)
    ]
    assert [host.wait(200) for host in hosts] == [0, 0]
    for kind in ("steps", "rounds"):
        assert (tmp_path / f"{kind}0.npy").read_bytes() == (tmp_path / f"{kind}1.npy").read_bytes()
    steps, rounds = map(helpers.results, sorted(tmp_path.glob("run/trials/*")))
    assert steps["privacy"] and rounds["privacy"] and {phase["outcome"] for phase in rounds["phases"]} == {"kept"}


@pytest.mark.parametrize(("cohorts", "shape"), [([1], (1, 8)), ([8], (8, 1)), ([3], (1, 8)), ([6, 2], (2, 4))])
def test_the_mesh_wastes_no_device_and_neighbours_share_images(cohorts, shape):
    devices = mesh_for(cohorts, 64).devices
    assert devices.shape == shape and devices[:, 0].tolist() == jax.devices()[: shape[0]]
