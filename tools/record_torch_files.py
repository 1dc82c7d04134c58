"""Rewrites tests/reference/torch_files: one small network, in each way that people save one.

pip install '.[dev,peer]'
python -m tools.record_torch_files
"""

import argparse
import collections
import dataclasses
import pathlib

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = pathlib.Path(__file__).parent.parent / "tests/reference/torch_files"


class AttributeDict(dict):
    """As Lightning's hyper-parameters are."""


@dataclasses.dataclass
class Options:
    folder: pathlib.PurePath
    sizes: collections.deque


def main() -> None:
    torch.manual_seed(0)
    layers = {"conv1": torch.nn.Conv2d(3, 2, 2), "bn1": torch.nn.BatchNorm2d(2), "fc": torch.nn.Linear(2, 3)}
    model = torch.nn.Sequential(collections.OrderedDict(layers)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    state = model.state_dict()
    clutter = {
        "epoch": np.int64(3),
        "scores": np.arange(3.0),
        "args": argparse.Namespace(rate=0.1, device=torch.device("cpu"), dtype=torch.float16, tags={"a"}),
        "hyper_parameters": AttributeDict(options=Options(pathlib.PurePosixPath("data"), collections.deque([1]))),
        "optimizer_states": [optimizer.state_dict()],
        "loss": torch.nn.CrossEntropyLoss(torch.ones(3)),
        "class_to_idx": {"hen": 2, "ant": 0, "bee": 1},
    }
    flat = torch.cat([torch.zeros(1), state["fc.weight"].T.flatten(), state["fc.bias"]])
    views = {"fc.weight": flat[1:7].view(2, 3).T, "fc.bias": flat[7:]}
    FOLDER.mkdir(exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, FOLDER / "right.safetensors")
    torch.save(state, FOLDER / "plain.pth")
    torch.save({"state_dict": state} | clutter, FOLDER / "lightning.ckpt")
    torch.save({"net": state | views} | clutter, FOLDER / "old_format.pth.tar", _use_new_zipfile_serialization=False)
    torch.save({"mine": model.state_dict(keep_vars=True)} | clutter, FOLDER / "protocol_5.pt", pickle_protocol=5)
    torch.save({"model_ema": {key: 2 * tensor for key, tensor in state.items()}, "model": state}, FOLDER / "ema.pt")
    torch.save({"student": state, "tutor": state}, FOLDER / "two.pt")
    torch.save(optimizer.state_dict(), FOLDER / "optimizer.pt")
    torch.save(model, FOLDER / "whole.pt")
    torch.save({"model": model, "epoch": 3}, FOLDER / "whole_inside.pt")
    torch.jit.script(model.fc).save(FOLDER / "script.pt")
    for name, kind in (("half", torch.float16), ("bfloat16", torch.bfloat16)):
        torch.save({key: x.to(kind) if x.is_floating_point() else x for key, x in state.items()}, FOLDER / f"{name}.pt")


if __name__ == "__main__":
    main()
