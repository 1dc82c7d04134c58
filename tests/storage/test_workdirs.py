"""A workdir loses nothing to odd paths, outages, missing locks or its owner's own files."""

import errno
import fcntl
import os
import pathlib
import signal
import stat
import subprocess
import sys
import uuid

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dptta_jax import UserError
from dptta_jax.storage import checkpoint
from dptta_jax.storage.workdir import Unreachable, Workdir
from tests import helpers
from tests.running.interruptions import signalled_at


def checkpointed(location):
    workdir = Workdir(str(location))
    with workdir.locked():
        progress = checkpoint.Progress(["a"], "", step=1, predicted=1, chunks=(0,))
        checkpoint.save(workdir, progress, [{"theta": np.ones((1, 3))}], [np.zeros((1, 2, 8))])
    return workdir


def restored(workdir):
    progress = checkpoint.unfinished_progress(workdir, ["a"], [])
    return checkpoint.restore(workdir, progress, [["theta"]])[0]["theta"].tolist()


def test_a_run_resumes_from_a_file_url_with_brackets_and_keeps_its_files_to_their_owner(tmp_path, tiny, capsys):
    workdir = tmp_path / "study [2026]/run"
    with signalled_at(2):
        helpers.run(workdir.as_uri(), tiny)
    helpers.run(workdir.as_uri(), tiny)
    assert "Resuming at step 2" in capsys.readouterr().out
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in workdir.glob("[!.]*.*")}
    assert modes == dict.fromkeys(["predictions.csv", "report.html", "results.json", "run.json"], 0o600)

    mine = [workdir / "checkpoint" / name for name in ("state-3", "progress.json")]
    for count, path in enumerate(mine, 1):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
        helpers.run(workdir, tiny)
        assert [path.read_text() for path in mine[:count]] == ["mine"] * count


def test_discarding_takes_no_file_of_the_users_or_of_a_similar_name():
    bucket = f"memory://{uuid.uuid4()}"
    other, own = checkpointed(f"{bucket}/eps1"), checkpointed(f"{bucket}/eps[1]")
    own.write_json("checkpoint/notes.json", {})
    checkpoint.discard(own)
    assert own.names_in("checkpoint") == ["notes.json"] and restored(other) == [1, 1, 1]


@pytest.mark.parametrize("method", ["info", "ls", "cat_file", "get_file"])
def test_an_outage_is_neither_absence_nor_damage(monkeypatch, method):
    class HttpError(Exception):
        pass

    def fail(*_, **__):
        raise HttpError("503")

    workdir = checkpointed(f"memory://{uuid.uuid4()}/run")
    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="remove nothing"):
        patch.setattr(MemoryFileSystem, method, fail)
        restored(workdir)
    assert restored(workdir) == [1, 1, 1]


def test_a_failing_disk_is_not_damage(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    workdir = checkpointed(tmp_path)
    monkeypatch.setattr(pathlib.Path, "read_bytes", fail)
    with pytest.raises(OSError, match="Input/output"):
        restored(workdir)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_dead_nodes_lock_is_taken_over_and_a_live_one_stops(tmp_path, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", fail)
    (tmp_path / ".lock").write_text("1234\nanother-node\n")
    with (older := Workdir(str(tmp_path))).locked(), (newer := Workdir(str(tmp_path))).locked():
        newer.write_json("a.json", {})
        for change in (lambda: older.write_json("a.json", {}), lambda: older.remove("a.json")):
            with pytest.raises(UserError, match="taken over"):
                change()


def test_sigterm_ends_a_process_that_has_joined_its_hosts_and_is_still_planning():
    code = (
        "import argparse, os, signal, time; from dptta_jax.cli import process\n"
        f"given = dict(coordinator='127.0.0.1:{helpers.free_port()}', num_processes=1, process_id=0)\n"
        "process.join_hosts(argparse.Namespace(detect_cluster=False, **given))\n"
        "os.kill(os.getpid(), signal.SIGTERM); time.sleep(1)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=helpers.ROOT).returncode == -signal.SIGTERM


def test_a_workdir_inside_the_data_and_a_source_with_no_readable_image_are_refused_at_once(tmp_path, tiny):
    images = helpers.write_class_folders(tmp_path / "images", 8)
    with pytest.raises(UserError, match="inside the images' folder"):
        helpers.run(images / "run", tiny | {"data.source": images})
    for path in images.rglob("*.png"):
        path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(UserError, match="None of the 8 images can be read"):
        helpers.run(tmp_path / "run", tiny | {"data.source": images})
    assert not list(tmp_path.rglob("run"))
