"""The cloud launchers, against stand-in commands that only record what they are asked."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.helpers import ROOT

AWKWARD = "--config.data.source=/my data/it's; $(touch hacked) `x`"
JOB = ["--", "sweep", "--config=tent", AWKWARD]
TPU = ["--name=pod", "--zone=z", "--workdir=gs://b/run", "--poll_seconds=0"]
STAND_IN = """
import json, os, sys
name, log = os.path.basename(sys.argv[0]), os.environ["LOG"]
earlier = open(log).read()
open(log, "a").write(json.dumps([name, *sys.argv[1:], *([sys.stdin.read()] if name == "sbatch" else [])]) + "\\n")
preempted = os.environ.get("FAULT") == "preempt" and earlier.count('"create"') == 1
if "describe" in sys.argv:
    state = "SUSPENDED" if preempted and "dptta_jax.sweep" in earlier else "ACTIVE"
    print(state if "describe" in earlier else "WAITING_FOR_RESOURCES")
if "dptta_jax.sweep" in " ".join(sys.argv) and (preempted or os.environ.get("FAULT") == "fail"):
    sys.exit(143)
"""


@pytest.fixture
def shell(tmp_path):
    """Runs a command with only the stand-ins on its PATH, and returns it with the calls that they got."""
    for name in ("gcloud", "sbatch", "srun", "scontrol"):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{STAND_IN}")
        (tmp_path / name).chmod(0o755)

    def run(*command, fault=""):
        (log := tmp_path / "log").write_text("")
        environment = {"PATH": str(tmp_path), "LOG": str(log), "FAULT": fault, "SLURM_JOB_ID": "7"}
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        return done, [json.loads(line) for line in log.read_text().splitlines()]

    return run


def launcher(name):
    return sys.executable, ROOT / f"launch/{name}.py"


def verbs(calls):
    return [call[4] if call[1] == "compute" else call[2] for call in calls if "describe" not in call]


def test_tpu_creates_installs_runs_fetches_and_deletes(shell):
    done, calls = shell(*launcher("tpu"), "all", *TPU, *JOB)
    assert done.returncode == 0 and verbs(calls) == ["create", "scp", "ssh", "ssh", "rsync", "delete"]
    [job] = [word for call in calls for word in call if "dptta_jax.sweep" in word]
    assert shlex.split(job.removeprefix("--command="))[-3:] == [AWKWARD, "--workdir=gs://b/run", "--detect_cluster"]
    assert all("--worker=all" in call for call in calls if call[4] in ("ssh", "scp"))


def test_tpu_makes_a_preempted_spot_slice_again(shell):
    done, calls = shell(*launcher("tpu"), "all", "--spot", *TPU, *JOB, fault="preempt")
    assert done.returncode == 0 and "--spot" in calls[0]
    assert verbs(calls) == ["create", "scp", "ssh", "ssh", "delete", "create", "scp", "ssh", "ssh", "rsync", "delete"]


def test_tpu_does_not_retry_a_real_failure_and_leaves_no_slice(shell):
    done, calls = shell(*launcher("tpu"), "all", "--spot", *TPU, *JOB, fault="fail")
    assert "the job failed" in done.stderr and verbs(calls) == ["create", "scp", "ssh", "ssh", "delete"]


@pytest.mark.parametrize(("fault", "after"), [("", []), ("fail", [["scontrol", "requeue", "7"]])])
def test_slurms_script_passes_arguments_whole_and_requeues_after_a_save(shell, tmp_path, fault, after):
    _, [submitted] = shell(*launcher("slurm"), "--nodes=2", "--gpus_per_node=4", "--workdir=/w", *JOB)
    assert {"--nodes=2", "--gpus-per-node=4", "--ntasks-per-node=4", "--signal=TERM@120"} <= set(submitted)
    _, [srun, *rest] = shell("/bin/bash", "-c", submitted[-1], fault=fault)
    assert srun[-3:] == [AWKWARD, "--workdir=/w", "--detect_cluster"] and rest == after
    assert not (tmp_path / "hacked").exists()


@pytest.mark.parametrize(
    ("name", "options"), [("tpu", ["all", *TPU]), ("slurm", ["--workdir=w"]), ("local", ["--workdir=w"])]
)
def test_a_dry_run_prints_and_runs_nothing(shell, tmp_path, name, options):
    done, calls = shell(*launcher(name), *options, "--dry_run", *JOB)
    assert done.returncode == 0 and "dptta_jax.sweep" in done.stdout and not calls and not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("tpu", ["all", *TPU, "--workdir=/local", *JOB], "gs://"),
        ("slurm", ["--workdir=w"], "end the command with the job"),
    ],
)
def test_mistakes_are_named(shell, name, words, message):
    done, calls = shell(*launcher(name), *words)
    assert message in done.stderr and not calls
