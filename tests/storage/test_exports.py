"""An export appears whole or not at all, and replaces nothing but an export."""

import itertools
import json
import os
import shutil
import signal
import stat
import uuid

import numpy as np
import pytest

from dptta_jax import UserError
from dptta_jax.models.loading import load_model
from dptta_jax.storage.exports import Provenance, export_into
from dptta_jax.storage.workdir import Workdir
from tests import helpers


@pytest.fixture(scope="module")
def export(tiny_model):
    loaded = load_model(str(tiny_model))

    def export(location, private=True, model=loaded):
        recipe = helpers.resolved({"mode": "dp" if private else "plain", "learning_rate": 1, "clip_norm": 1})
        export_into(str(location), model, {"head.bias": np.full(4, private, np.float32)}, Provenance(recipe))

    return export


def content(location):
    workdir = Workdir(str(location))
    return {name: workdir.read_bytes(name) for name in workdir.names_in("") if not name.startswith(".")}


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_failure_at_any_move_leaves_the_old_export_and_a_kill_leaves_no_mixture(
    tmp_path, export, monkeypatch, in_bucket
):
    folder, move = f"memory://{uuid.uuid4()}/m[1]" if in_bucket else tmp_path / "m[1]", Workdir.move
    export(folder, private=False), export(tmp_path / "new")
    old, new = content(folder), content(tmp_path / "new")
    for failing in itertools.count():

        def move_or_fail(*given, count=itertools.count(), failing=failing):  # noqa: B008
            assert "model.safetensors" not in (now := content(folder)) or now in (old, new)
            if next(count) == failing:
                if not in_bucket:  # as a kill would leave it
                    shutil.copytree(folder, tmp_path / f"killed{failing}")
                raise OSError("No space left on device")
            move(*given)

        monkeypatch.setattr(Workdir, "move", move_or_fail)
        try:
            export(folder)
            break
        except OSError:
            assert content(folder) == old
    monkeypatch.undo()
    for killed in tmp_path.glob("killed*"):
        export(killed)
        assert content(killed) == new and not (killed / ".outgoing").exists()
    assert failing == 8 and content(folder) == new and set(Workdir(str(folder)).names_in("")) <= {".lock", *new}


def test_a_signal_waits_until_the_export_is_whole(tmp_path, export, monkeypatch):
    export(tmp_path, private=False)
    move = Workdir.move
    monkeypatch.setattr(Workdir, "move", lambda *given: (os.kill(os.getpid(), signal.SIGINT), move(*given)))
    with pytest.raises(KeyboardInterrupt):
        export(tmp_path)
    assert len(content(tmp_path)) == 4 and json.loads(content(tmp_path)["privacy.json"])["privacy"]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "privacy.json"])
def test_a_strangers_file_is_never_replaced(tmp_path, export, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"holds {name}"):
        export(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_other_files_stay_and_so_do_weights_that_were_copied_in(tmp_path, export, tiny_model):
    (tmp_path / "README.md").write_text("mine")
    export(tmp_path), export(tmp_path, private=False)
    assert content(tmp_path)["README.md"] == b"mine"
    shutil.copy(tiny_model / "model.safetensors", tmp_path)
    with pytest.raises(UserError, match="holds model.safetensors"):
        export(tmp_path)


def test_the_source_is_kept_under_any_name(tmp_path, export):
    export(source := tmp_path / "a b")
    (tmp_path / "link").symlink_to(source)
    shutil.copytree(source, tmp_path / "links", copy_function=os.symlink)
    for name in ("a b", "links"):
        model = load_model(str(tmp_path / name))
        for location in (source.as_uri(), tmp_path / "link", f"file://{tmp_path}/link"):
            with pytest.raises(UserError, match="source model"):
                export(location, model=model)


def test_only_a_model_with_a_guarantee_is_readable_by_others(tmp_path, export):
    (tmp_path / "usual").touch()
    for private, mode in ((False, 0o600), (True, stat.S_IMODE((tmp_path / "usual").stat().st_mode))):
        export(tmp_path, private)
        assert stat.S_IMODE((tmp_path / "model.safetensors").stat().st_mode) == mode
