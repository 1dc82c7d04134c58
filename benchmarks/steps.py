"""The benchmark's parts that time a step. Each yields the rows of a table, header first."""

import argparse
import sys
from collections.abc import Iterator

import numpy as np
from probes import probe
from turns import Measured, in_turns
from worker import Case

DP_TENT_GFLOP = 67  # for one image through ViT-B/16
Rows = Iterator[list[str]]


def private(flags: argparse.Namespace, base: Case) -> Rows:
    split = flags.peer_microbatch or (0 if flags.no_peer else _best_peer_microbatch(flags, base))
    yield [
        "dp",
        "ours, ms",
        "MB",
        "compile, s",
        "peer, ms",
        "MB",
        "speed-up",
        f"peer in {split}s, ms",
        "MB",
        "speed-up",
        "Δ differs by",
    ]
    for method in flags.methods:
        case = base._replace(method=method)
        ours, *peers = _measure(flags, [case], [case, case._replace(microbatch=split)])
        row = [method, str(ours), _memory(ours), f"{ours.compile_seconds:.1f}"]
        for peer in peers:
            row += [str(peer), _memory(peer), f"{peer.median / ours.median:.2f} ×"]
        yield [*row, _same_update(ours, peers, case)]


def filtered(flags: argparse.Namespace, base: Case) -> Rows:
    scales = probe("logit_scales", base.folder, base.batch_size)
    yield ["half filtered", "kept", "ours, ms", "peer, ms", "speed-up", "Δ differs by"]
    for method, scale in scales.items():
        for mode in ("plain", "clip"):
            case = base._replace(method=method, mode=mode, logit_scale=scale)
            ours, *peers = _measure(flags, [case], [case])
            against = [cell for peer in peers for cell in (str(peer), f"{peer.median / ours.median:.2f} ×")]
            yield [
                f"{method}, {mode}",
                f"{ours.kept} of {case.batch_size}",
                str(ours),
                *against,
                _same_update(ours, peers, case),
            ]


def overhead(flags: argparse.Namespace, base: Case) -> Rows:
    cases = {"plain": base._replace(mode="plain"), "dp": base, "dp, correlated": base._replace(noise="correlated")}
    rate = probe("matmul_rate", base.dtype)
    measured = _measure(flags, list(cases.values()), [])
    rate = (rate + probe("matmul_rate", base.dtype)) / 2
    yield ["our Tent", "ms", "against plain", f"share of the matmul rate, {rate:,.0f} GFLOP/s"]
    for name, found in zip(cases, measured, strict=True):
        share = DP_TENT_GFLOP * base.batch_size / found.median * 1000 / rate
        yield [
            name,
            str(found),
            f"{found.median / measured[0].median:.3f} ×",
            f"{share:.0%}" if "base" in flags.architecture else "",
        ]


def _measure(flags: argparse.Namespace, ours: list[Case], peers: list[Case]) -> list[Measured]:
    sides = [(sys.executable, "ours.py", case) for case in ours]
    sides += [(flags.peer_python, "peer.py", case) for case in peers if not flags.no_peer]
    if flags.one_at_a_time:
        return [in_turns([side], flags.repeats, flags.warm_ups)[0] for side in sides]
    return in_turns(sides, flags.repeats, flags.warm_ups)


def _best_peer_microbatch(flags: argparse.Namespace, base: Case) -> int:
    batch = min(base.batch_size, flags.search_batch)
    sizes = [size for size in (1, 2, 4, 8, 16, 32) if size <= batch]
    sides = [(flags.peer_python, "peer.py", base._replace(batch_size=batch, microbatch=size)) for size in sizes]
    times = [found.median for found in in_turns(sides, 1, flags.warm_ups)]
    print(
        "The peer's ms an image, by microbatch:",
        {size: round(ms / batch, 2) for size, ms in zip(sizes, times, strict=True)},
    )
    return sizes[int(np.argmin(times))]


def _same_update(ours: Measured, peers: list[Measured], case: Case) -> str:
    distance = max((ours.distance_to(peer) for peer in peers), default=0.0)
    if not distance < (1e-3 if case.dtype == "float32" else 0.2):
        sys.exit(f"Error: the two sides' updates differ by {distance:.1e} in {case.method}, {case.mode}.")
    return f"{distance:.0e}" if peers else ""


def _memory(found: Measured) -> str:
    return f"{found.peak_mb:,.0f}" + (f" + {found.device_peak_mb:,.0f} on the device" if found.device_peak_mb else "")
