"""Stopping and carrying on, with rules 5 and 6 of the guarantee."""

import errno
import pathlib
import shutil
import signal
import stat
import subprocess
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dptta_jax import UserError, report
from dptta_jax.data import loader
from dptta_jax.errors import SourceLost
from dptta_jax.privacy import keys
from dptta_jax.running import batches
from dptta_jax.storage import checkpoint
from dptta_jax.storage.workdir import Workdir
from tests import helpers
from tests.helpers import assert_same_run, run
from tests.running.interruptions import signalled_at


@pytest.fixture(scope="module")
def fields(tiny):
    return tiny | {"noise": "correlated", "setting": "episodic", "method.name": "sar"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, fields):
    run(workdir := tmp_path_factory.mktemp("unbroken"), fields | {"noise_seed": 0})
    return workdir


@pytest.fixture(scope="module")
def half_done(tmp_path_factory, fields):
    """Under a secret key, stopped after four of six steps."""
    with signalled_at(4):
        run(workdir := tmp_path_factory.mktemp("half"), fields)
    return workdir


def saved_leaves(workdir):
    [state] = workdir.glob("checkpoint/state-*")
    with checkpoint._orbax() as checkpointer:
        return list(checkpointer.restore(state).values())


def test_stopping_twice_changes_nothing(tmp_path, fields, unbroken):
    for step, number in ((2, signal.SIGINT), (1, signal.SIGTERM)):  # the second stop is between the domains
        with signalled_at(step, number):
            run(tmp_path, fields | {"noise_seed": 0})
    run(tmp_path, fields | {"noise_seed": 0})
    assert_same_run(tmp_path, unbroken)


def test_the_methods_memory_is_resumed(tmp_path, tiny):
    eata = tiny | {
        "mode": "plain",
        "method.name": "eata",
        "method.fisher_alpha": 0,
        "model": "demo",
        "data.source": "demo",
    }
    eata |= {"data.limit": 32, "data.corruptions": "fog", "method.redundancy_threshold": 0.3}
    run(tmp_path / "whole", eata)
    with signalled_at(2):
        run(tmp_path / "broken", eata)
    run(tmp_path / "broken", eata)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("written", ["outputs/0.npz", "progress.json", "state-2", "predictions.csv", "results.json"])
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, fields, unbroken, written):
    replace, fields = pathlib.Path.replace, fields | {"noise_seed": 0, "checkpoint_seconds": 0}

    def fail(path, target):
        if str(target).endswith(written):
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(pathlib.Path, "replace", fail)
        run(tmp_path, fields)
    run(tmp_path, fields | {"checkpoint_seconds": 60})
    assert_same_run(tmp_path, unbroken)


def test_kill_9_loses_nothing_and_a_running_job_keeps_others_out(tmp_path, fields):
    fields = fields | {"noise_seed": 0, "data.rounds": 15}
    run(tmp_path / "whole", fields)
    with subprocess.Popen(helpers.command("main", tmp_path / "killed", fields | {"checkpoint_seconds": 0})) as job:
        while not (tmp_path / "killed/checkpoint/outputs/3.npz").exists() and job.poll() is None:
            time.sleep(0.01)
        job.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(UserError, match="Another process"):
                run(tmp_path / "killed", fields)
        finally:
            job.kill()
    run(tmp_path / "killed", fields)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_rule_5_the_checkpoint_is_private_small_and_leaves_no_trace(tmp_path, fields, monkeypatch, capsys):
    monkeypatch.setattr(keys, "secret_key", lambda: np.uint32([0xABCDEF12, 0x3456789A] * 4))
    with signalled_at(4):
        run(tmp_path, fields)
    leaves = saved_leaves(tmp_path)
    assert stat.S_IMODE((tmp_path / "checkpoint").stat().st_mode) == 0o700
    assert sum(leaf.size for leaf in leaves) < 8 * 32  # a few copies of the 32 adapted values
    secrets = [0xABCDEF12, 0x3456789A, *next(leaf for leaf in leaves if leaf.dtype == np.uint32).ravel().tolist()]
    run(tmp_path, fields)
    assert not (tmp_path / "checkpoint").exists()
    left = (
        b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        + str(capsys.readouterr()).encode()
    )
    assert not any(form in left for word in secrets for form in (str(word).encode(), word.to_bytes(4, "little")))


def test_rule_6_a_saved_key_is_used_again_only_for_an_exact_replay(tmp_path, fields, half_done):
    for name, change in (("a", {}), ("b", {}), ("other", {"microbatch": 1}), ("another", {"microbatch": 1})):
        run(shutil.copytree(half_done, tmp_path / name), fields | change)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert np.abs(helpers.weights(tmp_path / "other") - helpers.weights(tmp_path / "another")).max() > 1e-3
    assert helpers.rows(tmp_path / "other")[:28] == helpers.rows(tmp_path / "a")[:28]


def test_rule_6_nothing_is_published_while_a_step_might_be_redone(half_done):
    assert {path.name for path in half_done.iterdir()} - {".lock"} == {"checkpoint", "run.json"}


def test_rule_6_changed_settings_weights_or_data_are_refused_by_name(tmp_path, fields):
    own = {name: shutil.copytree(fields[name], tmp_path / name) for name in ("model", "data.source")}
    fields, workdir = fields | own, tmp_path / "run"
    with signalled_at(1):
        run(workdir, fields)
    with pytest.raises(UserError, match="epsilon was 10.0, and is now 5.0"):
        run(workdir, fields | {"epsilon": 5})
    for path, message in (
        ("data.source/fog/2/cat/002.png", "data has changed"),
        ("model/model.safetensors", "weights"),
    ):
        original = (tmp_path / path).read_bytes()
        (tmp_path / path).write_bytes(original[:-2] + bytes([original[-2] ^ 1, original[-1]]))
        with pytest.raises(UserError, match=message):
            run(workdir, fields)
        (tmp_path / path).write_bytes(original)
    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace("0.5", "0.4"))
    with pytest.raises(UserError, match="config"):
        run(workdir, fields)


def test_a_finished_run_and_a_strangers_files_are_left_alone(tmp_path, fields, unbroken, capsys):
    before = {path: path.stat().st_mtime_ns for path in unbroken.rglob("*.*") if path.name != ".lock"}
    run(unbroken, fields | {"noise_seed": 0})
    assert "already finished" in capsys.readouterr().out
    assert before == {path: path.stat().st_mtime_ns for path in before}
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="already holds model"):
        run(tmp_path, fields)


@pytest.mark.parametrize("part", ["outputs/0.npz", "progress.json", "state-4/d/*"])
def test_a_changed_byte_in_a_checkpoint_is_named_before_any_step(tmp_path, fields, half_done, monkeypatch, part):
    for path in (shutil.copytree(half_done, tmp_path / "run") / "checkpoint").glob(part):
        data = bytearray(path.read_bytes())
        data[data.index(b'"step": ') + 8 if part == "progress.json" else len(data) // 2] ^= 1
        path.write_bytes(data)
    monkeypatch.setattr(batches, "load_batches", None)
    with pytest.raises(UserError, match="checkpoint .* is damaged"):
        run(tmp_path / "run", fields)


def test_a_lost_source_stops_the_run_where_it_is_and_it_resumes(tmp_path, fields, unbroken, monkeypatch, capsys):
    source, put_batch = shutil.copytree(fields["data.source"], tmp_path / "images"), batches.put_batch
    fields = fields | {"noise_seed": 0, "data.source": source}

    def put_and_lose(*given):
        if source.exists():
            source.rename(tmp_path / "away")
        return put_batch(*given)

    with monkeypatch.context() as patch, pytest.raises(SourceLost):
        patch.setattr(batches, "put_batch", put_and_lose)
        patch.setattr(loader, "_IMAGES_AHEAD", 8)
        run(tmp_path / "run", fields)
    assert not (tmp_path / "run/results.json").exists()
    (tmp_path / "away").rename(source)
    assert not run(tmp_path / "run", fields)["unreadable"] and "Resuming at step" in capsys.readouterr().out
    assert_same_run(tmp_path / "run", unbroken)


def test_a_statistic_an_optimizer_and_a_teacher_are_resumed(tmp_path, tiny):
    (tmp_path / "all.py").write_text(
        "import optax\nfrom dptta_jax import Method, Objective, Statistic\n"
        "def loss(e):\n"
        "    return ((e.output.features - e.released) * e.teacher(e.image).features).sum() * e.public\n"
        "def every(num_classes):\n"
        "    statistic = Statistic(lambda e: e.output.features)\n"
        "    prepare = lambda public: public.mean(lambda model, image: image.mean() / 255)\n"
        "    return Method(Objective(example_loss=loss, optimizer=optax.adam(1.0), prepare=prepare,\n"
        "                            statistic=statistic, teacher=0.5, needs_public_data=False))\n"
    )
    fields = tiny | {"method.name": f"{tmp_path}/all.py:every", "noise_seed": 0, "noise": "correlated"}
    run(tmp_path / "whole", fields)
    with signalled_at(2):
        run(tmp_path / "broken", fields)
    run(tmp_path / "broken", fields)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


class StandInBucket(MemoryFileSystem):
    protocol = "gs"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))


def test_a_workdir_in_a_bucket(tmp_path, fields, unbroken):
    fsspec.register_implementation("gs", StandInBucket, clobber=True)
    with signalled_at(2):
        run("gs://bucket/run", fields | {"noise_seed": 0})
    run("gs://bucket/run", fields | {"noise_seed": 0})
    report.main(["gs://bucket/run"])
    with Workdir("gs://bucket/run").reading("") as copy:
        assert_same_run(copy, unbroken)
        assert (copy / "report/index.html").exists() and not (copy / "checkpoint").exists()
    with (
        (older := Workdir("gs://bucket/x")).locked(),
        Workdir("gs://bucket/x").locked(),
        pytest.raises(UserError, match="taken over"),
    ):
        older.write_json("a.json", {})
