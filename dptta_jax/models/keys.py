"""Finds a network among a file's keys: behind a wrapper's prefix, and with a head that its owner replaced."""

import dataclasses
import re
from collections.abc import Mapping

from dptta_jax.errors import UserError, listed, printable
from dptta_jax.models.layout import Layout
from dptta_jax.models.torch_files import Tensor

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")  # DataParallel's and torch.compile's
_COUNTERS = "num_batches_tracked|n_averaged|total_ops|total_params"  # of BatchNorm, AveragedModel and thop
_AVERAGED = re.compile(r"ema|swa|averag|teacher", re.IGNORECASE)


def with_keys(layout: Layout, tensors: Mapping[str, Tensor], where: str) -> Layout:
    """With `keys` for this file. They leave out the tensors that are no part of the network."""
    unused = re.compile(rf"(.*\.)?({_COUNTERS}|{layout.unused or _COUNTERS})")
    keys = {_plain(key): key for key in tensors if not unused.fullmatch(key)}
    prefix, copies = _prefix(keys, layout.stored_as(layout.spec.stem)[0], where)
    outside = sorted(key for key in keys if not key.startswith(prefix))
    # A loss's class weights do no harm. A layer round the network would change its answers.
    layers = [
        key
        for key in outside
        if key.endswith(".bias") or (key.endswith(".weight") and len(tensors[keys[key]].shape) > 1)
    ]
    if layers := [key for key in layers if not key.startswith(copies)]:
        raise UserError(
            f"{where} has layers outside the network {printable(prefix[:-1])}: {printable(listed(layers, 4))}. "
            "Save the network alone, with its head in the usual place."
        )
    parts = printable(listed(dict.fromkeys(key.partition(".")[0] for key in outside)))
    notes = (f"The network is {printable(prefix[:-1])}. The checkpoint's other tensors are not used: {parts}.",)
    inside = {key.removeprefix(prefix): stored for key, stored in keys.items() if key.startswith(prefix)}
    return dataclasses.replace(layout, keys=_with_head(layout, inside), notes=layout.notes + notes * bool(outside))


def _plain(key: str) -> str:
    """torchvision's first DenseNets had `norm.1` for `norm1`."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.", r"\1", _WRAPPERS.sub("", key))


def _prefix(keys: Mapping[str, str], stem: str, where: str) -> tuple[str, tuple[str, ...]]:
    """What comes before the first layer's name, and the same for the network's averaged copies."""
    found = [key.removesuffix(stem) for key in keys if f".{key}".endswith(f".{stem}")]
    found = [one for one in found if not any(one != other and one.startswith(other) for other in found)]
    main = [one for one in found if not _AVERAGED.search(one)] or found
    if len(main) > 1:
        raise UserError(f"{where} has several networks: {printable(listed(main))}. Save the one to adapt alone.")
    return (main or [""])[0], tuple(found)


def _with_head(layout: Layout, keys: dict[str, str]) -> dict[str, str]:
    """A head's one linear layer may have any place in a `Sequential`: its dropout has no tensors."""
    head = layout.stored_as(layout.spec.head)[0]
    if f"{head}.weight" in keys:
        return keys
    within = re.sub(r"(\.\d+)+$", "", head)
    found = [key.removesuffix(".weight") for key in keys if re.fullmatch(rf"{within}(\.\d+)*\.weight", key)]
    found = [layer for layer in found if layer not in layout.spec.renames().values()]
    moved = {f"{found[0]}.{part}": f"{head}.{part}" for part in ("weight", "bias")} if len(found) == 1 else {}
    return {moved.get(key, key): stored for key, stored in keys.items()}
