"""The cloud launchers, with nothing on their PATH but the stand-in commands and a shell's basic tools."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGTERM

import pytest

ROOT = Path(__file__).parents[2]
AWKWARD = "--config.data.source=/my data/it's; $(touch hacked) `x`"
JOB = ["--", "sweep", "--config=tent", AWKWARD]
TPU = ["--name=pod", "--zone=z", "--workdir=gs://b/run", "--poll_seconds=0"]
STARTS = ["create", "scp", "ssh", "job"]
TOOLS = ("bash", "flock", "setsid", "mkdir", "rm", "cat", "grep", "wc", "head", "tail", "true")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="a worker is a Linux machine")


@pytest.fixture
def shell(tmp_path):
    """Runs a command, and returns it with the calls that the stand-ins got."""
    for name in TOOLS:
        (tmp_path / name).symlink_to(shutil.which(name))
    for name in ("gcloud", "sbatch", "srun", "scontrol", *(f"worker{n}/dptta/.venv/bin/python" for n in (0, 1))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{Path(__file__).with_name('stand_in.py').read_text()}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "slice").touch()

    def run(*command, faults=None, output=subprocess.PIPE):
        (log := tmp_path / "calls").write_text("")
        slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "6"}
        environment = {"PATH": str(tmp_path), "FAULTS": json.dumps(faults or {})} | slurm
        streams = {"stdout": output, "stderr": output, "text": True}
        done = subprocess.run(command, env=environment, cwd=tmp_path, start_new_session=True, timeout=120, **streams)
        return done, [json.loads(line) for line in log.read_text().splitlines()]

    yield run
    (tmp_path / "done").touch()


def launcher(name):
    """With the default action for each signal, which a test run in the background would not pass on."""
    start = "import runpy, signal, sys\nfor n in 1, 2: signal.signal(n, signal.SIG_DFL)\n"
    start += f"sys.path.insert(0, {str(ROOT / 'launch')!r})\nimport tpu_job\ntpu_job._MOST_SILENT_POLLS = 3\n"
    start += f"runpy.run_module({name!r}, run_name='__main__')"
    return sys.executable, "-S", "-c", start


def verbs(calls):
    """With a job's polls as one."""
    named = (call[0] for call in calls if call[0] not in ("describe", "list"))
    return [verb for verb, same in itertools.groupby(named) for _ in list(same)[: 1 if verb == "job" else None]]


def started(folder):
    return sorted(map(json.loads, (folder / "started").read_text().splitlines()))


def test_tpu_creates_installs_runs_deletes_and_fetches(shell, tmp_path):
    done, calls = shell(*launcher("tpu"), "all", *TPU, *JOB, faults={"describe 1": "fail", "delete 1": "fail"})
    assert done.returncode == 0 and verbs(calls) == [*STARTS, "delete", "delete", "rsync"]
    assert [job[-3:] for job in started(tmp_path)] == [[AWKWARD, "--workdir=gs://b/run", "--detect_cluster"]] * 2
    assert done.stdout.count("worker1 is at work") == 1 and not list(tmp_path.rglob("hacked"))
    assert all("--worker=all" in call for call in calls if call[0] in ("scp", "ssh", "job"))
    assert not (tmp_path / "slice").read_text()


def test_tpu_job_outlives_dropped_connections_and_starts_once(shell, tmp_path):
    faults = {"worker1": "wait", "job 1": "drop", "job 2": "fail", "job 3": "drop", "job 12": "let the job end"}
    offline = {
        f"{verb} {n}": "fail"
        for verb, first in (("job", 4), ("describe", 4), ("list", 2))
        for n in range(first, first + 7)
    }
    done, calls = shell(*launcher("tpu"), "all", *TPU, *JOB, faults=faults | offline)
    assert done.returncode == 0 and verbs(calls) == [*STARTS, "delete", "rsync"]
    assert [job[0] for job in started(tmp_path)] == ["worker0", "worker1"] and (tmp_path / "done").exists()


def test_tpu_run_joins_its_own_job_and_leaves_another_alone(shell, tmp_path):
    waiting = {"worker0": "wait", "worker1": "wait"}
    assert shell(*launcher("tpu"), "run", *TPU, *JOB, faults=waiting | {"job 2": SIGINT})[0].returncode == 130
    assert "another command is still running" in shell(*launcher("tpu"), "run", *TPU, *JOB, "--other")[0].stderr
    assert shell(*launcher("tpu"), "run", *TPU, *JOB, faults={"job 2": "let the job end"})[0].returncode == 0
    assert len(started(tmp_path)) == 2
    assert shell(*launcher("tpu"), "run", *TPU, *JOB)[0].returncode == 0 and len(started(tmp_path)) == 4


@pytest.mark.parametrize(("task", "code"), [(1, 1), (2, 2), ("restart", 1)])
def test_tpu_ends_the_other_workers_when_one_fails(shell, tmp_path, task, code):
    done, _ = shell(*launcher("tpu"), "run", *TPU, *JOB, faults={"worker0": "wait", "worker1": task})
    assert done.returncode == code and "worker1 is at work" in done.stderr
    assert shell("flock", "worker0/dptta-job/lock", "true")[0].returncode == 0
    assert not (tmp_path / "worker0/dptta-job/exit").exists()


def test_tpu_makes_a_preempted_spot_slice_again(shell):
    done, calls = shell(*launcher("tpu"), "all", "--spot", *TPU, *JOB, faults={"job 1": "preempt"})
    assert done.returncode == 0 and all("--spot" in call for call in calls if call[0] == "create")
    assert verbs(calls) == [*STARTS, "delete", *STARTS, "delete", "rsync"]


@pytest.mark.parametrize(
    ("action", "faults", "code", "before"),
    [
        ("all", {"create": SIGINT}, 130, ["create"]),
        ("all", {"describe 1": SIGINT}, 130, ["create"]),
        ("all", {"describe 1": SIGTERM, "delete": SIGINT}, 143, ["create"]),
        ("all", {"describe 1": SIGINT, "states": ["PROVISIONING"] * 7 + ["ACTIVE"]}, 130, ["create"]),
        ("all", {"job": SIGHUP}, 129, STARTS),
        ("all", {"describe": "fail"}, 1, ["create"]),
        ("all", {"states": ["FAILED"]}, 1, ["create"]),
        ("all", {"create": "fail"}, 1, ["create"]),
        ("all", {"create": "lose the answer"}, 1, ["create"]),
        ("all", {"scp": "fail"}, 1, ["create", "scp"]),
        ("all", {"worker0": 143, "worker1": 143, "describe 3": "fail"}, 1, [*STARTS, "ssh"]),  # which is no preemption
        ("all", {"job": "fail"}, 1, STARTS),
        ("all", {"job": "preempt", "describe 5": SIGTERM}, 143, [*STARTS, "delete", "create"]),
        ("create", {"describe 1": SIGINT}, 130, ["create"]),
    ],
    ids=str,
)
def test_tpu_leaves_no_slice_behind(shell, tmp_path, action, faults, code, before):
    done, calls = shell(*launcher("tpu"), action, "--spot", *TPU, *JOB, faults=faults)
    assert verbs(calls)[: len(before)] == before and set(verbs(calls)[len(before) :]) == {"delete"}
    assert not (tmp_path / "slice").read_text() and done.returncode == code
    assert "Traceback" not in done.stderr and "BILLED" not in done.stderr


def test_tpu_deletes_when_nothing_reads_its_output(shell, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as output:
        _, calls = shell(*launcher("tpu"), "all", *TPU, *JOB, faults={"describe 1": SIGINT}, output=output.fileno())
    assert verbs(calls) == ["create", "delete"] and not (tmp_path / "slice").read_text()


@pytest.mark.parametrize(("faults", "last"), [({}, "rsync"), ({"job": "preempt"}, "delete")])
def test_tpu_ends_by_saying_that_a_delete_failed(shell, faults, last):
    done, calls = shell(*launcher("tpu"), "all", *TPU, *JOB, faults=faults | {"delete": "fail"})
    *_, warning, command, _ = done.stderr.splitlines()
    assert done.returncode == 3 and "MAY STILL BE BILLED" in warning and "queued-resources delete pod" in command
    assert verbs(calls)[-1] == last and ("the job failed" in done.stderr) == bool(faults)


def test_tpu_deletes_a_slice_that_it_did_not_make_only_when_told_to(shell, tmp_path):
    assert shell(*launcher("tpu"), "create", *TPU)[0].returncode == 0
    done, calls = shell(*launcher("tpu"), "all", *TPU, *JOB)
    assert "exists already" in done.stderr and done.returncode == 2 and not verbs(calls)
    assert verbs(shell(*launcher("tpu"), "run", *TPU, *JOB, faults={"job": "preempt"})[1]) == ["job"]
    assert shell(*launcher("tpu"), "delete", *TPU)[0].returncode == 0 and not (tmp_path / "slice").read_text()


def test_tpu_fetches_no_checkpoint_at_any_depth(shell):
    _, [call] = shell(*launcher("tpu"), "fetch", *TPU)
    [pattern] = [word.removeprefix("--exclude=") for word in call if word.startswith("--exclude=")]
    secret = [f"{folder}checkpoint/{name}" for folder in ("", "tuning/", "a/b/") for name in ("", "state-2/d/0")]
    wanted = ["results.json", "tuning/run.json", "trials/000-checkpoint_seconds=1/model/model.safetensors"]
    assert "," not in pattern  # gcloud would split it there
    assert [path for path in secret + wanted if not re.match(pattern, path)] == wanted


@pytest.mark.parametrize(("faults", "after"), [({}, []), ({"job": "fail"}, [["scontrol", "requeue", "7"]])])
def test_slurms_script_passes_arguments_whole_and_requeues_after_a_save(shell, tmp_path, faults, after):
    shape = ["--nodes=2", "--gpus_per_node=4", "--cpus_per_gpu=6"]
    _, [submitted] = shell(*launcher("slurm"), *shape, "--workdir=/w", *JOB)
    assert {"--nodes=2", "--gpus-per-node=4", "--ntasks-per-node=4", "--signal=TERM@120"} <= set(submitted)
    _, [srun, *rest] = shell("/bin/bash", "-c", submitted[-1], faults=faults)
    assert srun[-3:] == [AWKWARD, "--workdir=/w", "--detect_cluster"] and rest == after
    assert "--cpus-per-task=6" in submitted and "--cpus-per-task=6" in srun and not (tmp_path / "hacked").exists()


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
        ("tpu", ["all", *TPU, "--poll_seconds=-1", *JOB], "--poll_seconds"),
        ("slurm", ["--workdir=w", "--nodes=0", *JOB], "1 or more"),
        ("local", ["--workdir=w", "--processes=0", *JOB], "1 or more"),
        ("local", ["--workdir=w", *JOB, "--workdir=x"], "before the --"),
    ],
)
def test_mistakes_are_named(shell, name, words, message):
    done, calls = shell(*launcher(name), *words)
    assert message in done.stderr and done.returncode == 2 and not calls
