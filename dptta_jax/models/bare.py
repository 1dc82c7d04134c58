"""Makes the `config.json` that a bare file of weights lacks, from the architecture's name and the tensors' shapes."""

import functools
import json
from pathlib import Path
from typing import Any

from dptta_jax.errors import UserError, suggestion
from dptta_jax.models.keys import with_keys
from dptta_jax.models.layout import Layout
from dptta_jax.models.settings import Settings
from dptta_jax.models.timm_layout import timm_layout
from dptta_jax.models.torch_files import Contents

USUAL_INPUTS = Path(__file__).with_name("usual_inputs.json")  # written by tools/record_usual_inputs.py


@functools.cache
def _usual() -> dict[str, dict[str, Any]]:
    """Each library's preprocessing for each name, as `timm/resnet18`."""
    rows = json.loads(USUAL_INPUTS.read_text(encoding="utf-8"))
    return {f"{row['library']}/{name}": row["inputs"] for row in rows for name in row["names"].split()}


def base_name(architecture: str) -> str:
    """Without library and tag."""
    return architecture.strip().lower().rpartition("/")[2].partition(".")[0]


def bare_config(where: str, architecture: str, contents: Contents) -> dict[str, Any]:
    """In timm's form. A name that both libraries have is torchvision's, unless the keys are timm's."""
    given = architecture.strip().lower()
    names = [name for name in (given, f"torchvision/{given}", f"timm/{given}") if name in _usual()]
    if not names:
        known = dict.fromkeys(name.partition("/")[2] for name in _usual() if ("." in name) == ("." in given))
        near = suggestion(given.rpartition("/")[2], known)
        mend = near if near.startswith("Did") else "Give torchvision's or timm's name, such as resnet18."
        raise UserError(f"The architecture {architecture[:80]!r} is not supported. {mend}")
    configs = [_config(where, name, contents) for name in names]
    return next((config for config, fits in configs if fits), configs[0][0])


def _config(where: str, name: str, contents: Contents) -> tuple[dict[str, Any], bool]:
    """And whether the file has this network's first layer."""
    library, _, architecture = name.partition("/")
    inputs, tensors = _usual()[name], contents.tensors
    config: dict[str, Any] = {
        "architecture": architecture,
        "library": library,
        "num_classes": 2,
        "pretrained_cfg": inputs,
    }

    def read(args: dict[str, Any]) -> Layout:
        return with_keys(timm_layout(Settings(config | {"model_args": args}, where), None), tensors, where)

    usual = read({})
    args = usual.spec.implied_args({key: tensors[stored].shape for key, stored in usual.keys.items()})
    layout = read(args)
    keys = (layout.stored_as(end)[0] for end in (layout.spec.stem, f"{layout.spec.head}.weight"))
    stem, head = (tensors[key].shape if key in tensors else () for key in keys)
    args |= {"in_chans": stem[1]} if len(stem) == 4 and stem[1] != 3 else {}
    size, outputs = args.get("img_size", inputs["input_size"][-1]), head[0] if head else 2
    config["pretrained_cfg"] = inputs | {"input_size": [args.get("in_chans", 3), size, size]}
    config |= {"num_classes": outputs, "model_args": args}
    if contents.label_names and len(contents.label_names) == max(outputs, 2):
        config["label_names"] = list(contents.label_names)
    return config, bool(stem)
