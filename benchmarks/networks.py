"""The benchmark's part that times DP-Tent and the forward pass on the networks that people deploy."""

import argparse
import statistics
import sys
from pathlib import Path

import processes
from steps import Rows, check_same_update, measure
from worker import Case

# timm's name, pixels, images in a turn on a CPU, and the compiled peer's microbatch there.
NETWORKS = {
    "resnet18": ("resnet18", 128, 64, 16),
    "resnet50": ("resnet50", 224, 8, 4),
    "densenet": ("densenet121", 224, 8, 4),
    "mobilenet": ("mobilenetv3_large_100", 224, 32, 4),
    "efficientnet": ("efficientnet_b0", 224, 16, 4),
    "vit": ("vit_base_patch16_224", 224, 4, 4),
}
PEERS = {"eager": "Eager, not private", "compiled": "Compiled peer", "opacus": "Opacus"}


def networks(flags: argparse.Namespace, base: Case) -> Rows:
    """In brackets is our speed as a multiple of the peer's."""
    yield ["ms an image", "DP-Tent", *map(PEERS.__getitem__, flags.peers), "Forward", "Eager forward"]
    for word in flags.networks:
        name, _, dtype = word.partition(":")
        architecture, size, count, microbatch = NETWORKS[name]
        count, microbatch = (count, microbatch) if flags.on_cpu else (base.batch_size,) * 2
        case = base._replace(dtype=dtype or base.dtype, with_forward=True)
        if not flags.tiny:
            case = case._replace(folder=str(Path(base.folder, name)), batch_size=count)
            processes.probe("write_workload", case.folder, architecture, size, {}, count)
        peers = [peer for peer in flags.peers if not flags.no_peer and (peer != "opacus" or name == "vit")]
        sides = [
            (f"{peer}_peer.py", case._replace(microbatch=flags.compiled_microbatch or microbatch)) for peer in peers
        ]
        ours, *others = measure(flags, [case], sides, warm_ups=1)
        found = dict(zip(peers, others, strict=True))
        for peer in found.keys() - {"eager"}:
            check_same_update(ours, found[peer], case, peer)
        steps = [found[peer].ms if peer in found else [] for peer in flags.peers]
        cells = [_cell(case, ours.ms), *(_cell(case, times, ours.ms) for times in steps), _cell(case, ours.forward_ms)]
        cells.append(_cell(case, found["eager"].forward_ms if "eager" in found else [], ours.forward_ms))
        spread = max(max(side.ms) / side.median for side in (ours, *others)) - 1
        print(f"{word}: the slowest turn took {spread:.0%} longer than its side's median.", file=sys.stderr)
        yield [f"`{architecture}`, {size} pixels, {case.dtype}", *cells]


def _cell(case: Case, times: list[float], ours: list[float] | None = None) -> str:
    if not times:
        return ""
    ms = statistics.median(times)
    against = f" ({ms / statistics.median(ours):.2f} ×)" if ours else ""
    return f"{ms / case.batch_size:.{0 if ms > 100 * case.batch_size else 1}f}{against}"
