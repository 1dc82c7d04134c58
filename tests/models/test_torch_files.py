"""The files are PyTorch's own, from tools/record_torch_files.py."""

import pickle
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from dptta_jax import UserError
from dptta_jax.models.shards import Shards
from tests.models.variants import REFERENCE

FILES = REFERENCE / "torch_files"
RIGHT = load_file(FILES / "right.safetensors")


def contents(path):
    return Shards((path,), indexed=False).contents()


def read(path):
    return {key: tensor.read() for key, tensor in contents(path).tensors.items()}


@pytest.mark.parametrize("name", ["plain.pth", "lightning.ckpt", "old_format.pth.tar", "protocol_5.pt", "ema.pt"])
def test_the_state_dict_is_found_beside_anything(name):
    found = read(FILES / name)
    assert found.keys() == RIGHT.keys()
    for key, tensor in found.items():
        np.testing.assert_array_equal(tensor, RIGHT[key], strict=True)


def test_class_names_and_other_weights_are_noticed():
    assert contents(FILES / "lightning.ckpt")[1:] == (("ant", "bee", "hen"), ())
    assert "under model_ema: taking model" in contents(FILES / "ema.pt").notes[0]


@pytest.mark.parametrize(("name", "kind"), [("half.pt", "float16"), ("bfloat16.pt", "bfloat16")])
def test_half_precision_keeps_its_bits(name, kind):
    np.testing.assert_array_equal(read(FILES / name)["fc.weight"], RIGHT["fc.weight"].astype(kind), strict=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("whole.pt", "whole pickled model.*state_dict"),
        ("whole_inside.pt", "whole pickled model"),
        ("script.pt", "TorchScript"),
        ("two.pt", "several networks: student, tutor"),
        ("optimizer.pt", "no state dict"),
    ],
)
def test_a_file_without_one_state_dict_says_what_it_is(name, message):
    with pytest.raises(UserError, match=message):
        read(FILES / name)


def test_no_code_that_a_file_names_is_run(tmp_path):
    class Folder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "made",)

    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps({"state_dict": Folder()}))
    (tmp_path / "b.pth").write_bytes(pickle.dumps(Folder()))
    for name in ("a.pth", "b.pth"):
        with pytest.raises(UserError):
            read(tmp_path / name)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["plain.pth", "old_format.pth.tar"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, name):
    whole = (FILES / name).read_bytes()
    for length in (0, 5, 200, len(whole) // 2, len(whole) - 4):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(UserError, match="Cannot read .* again"):
            read(tmp_path / name)
