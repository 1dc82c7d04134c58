"""The benchmark's parts that time a step. Each yields the rows of a table, header first."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import processes
from turns import Measured, in_turns
from worker import Case

DP_TENT_GFLOP = 67  # of the matmuls, for one image through ViT-B/16 at 224 pixels
Rows = Iterator[list[str]]
_OPACUS, _COMPILED = "opacus_peer.py", "compiled_peer.py"
PEER_METHODS = ("tent", "eata", "sar", "deyo", "deyo_come")
_KERNELS_SHOWN = 20


def private(flags: argparse.Namespace, base: Case) -> Rows:
    splits = (
        [] if flags.no_peer else [(_OPACUS, None), *((s, _microbatch(flags, base, s)) for s in (_OPACUS, _COMPILED))]
    )
    yield ["dp", "side", "ms", "MB", "compile, s", "our speed-up", "Δ differs by"]
    for method in flags.methods:
        yield from _against(flags, base._replace(method=method), splits * (method in PEER_METHODS))


def filtered(flags: argparse.Namespace, base: Case) -> Rows:
    splits = [] if flags.no_peer else [(_OPACUS, None), (_COMPILED, _microbatch(flags, base, _COMPILED))]
    scales = processes.probe("logit_scales", base.folder)
    yield ["half filtered", "side", "ms", "MB", "compile, s", "our speed-up", "Δ differs by"]
    for method, mode in itertools.product((name for name in flags.methods if name in scales), ("plain", "clip")):
        yield from _against(flags, base._replace(method=method, mode=mode, logit_scale=scales[method]), splits)


def overhead(flags: argparse.Namespace, base: Case) -> Rows:
    cases = {"plain": base._replace(mode="plain"), "dp": base, "dp, correlated": base._replace(noise="correlated")}
    measured = measure(flags, list(cases.values()), warm_ups=not flags.is_vit_b16)
    rate = processes.probe("matmul_rate", base.dtype, flags.matmul_size) if flags.is_vit_b16 or flags.tiny else None
    yield ["our Tent", "ms", "against plain", *([f"share of the matmul rate, {rate:,.0f} GFLOP/s"] if rate else [])]
    for name, found in zip(cases, measured, strict=True):
        share = [f"{DP_TENT_GFLOP * base.batch_size / found.median * 1000 / rate:.0%}"] if rate else []
        yield [name, str(found), f"{found.median / measured[0].median:.3f} ×", *share]


def kernels(flags: argparse.Namespace, base: Case) -> Rows:
    """By the profiler, which adds some time of its own. Kernels that overlap each count in full."""
    found = sorted(processes.probe("kernel_times", base._asdict()).items(), key=lambda item: -item[1][0])
    if not found:
        sys.exit("Error: the profiler recorded no kernel. On a GPU it needs CUPTI, and the right to use it.")
    shown, total = dict(found[:_KERNELS_SHOWN]), np.sum([sums for _, sums in found], 0)
    if rest := [sums for _, sums in found[_KERNELS_SHOWN:]]:
        shown[f"{len(rest)} other kinds"] = np.sum(rest, 0)
    yield ["DP-Tent's kernels", "ms a step and device", "share", "calls"]
    for name, (ms, calls) in (shown | {"all": total}).items():
        yield [name[:80], f"{ms:,.3f}", f"{ms / total[0]:.1%}", f"{calls:,.0f}"]


def serving(flags: argparse.Namespace, base: Case) -> Rows:
    size, count = flags.image_size or 112, base.batch_size
    times = processes.probe("call_times", base._asdict(), size, flags.repeats)
    slowest, median = max(times["single"]), statistics.median(times["single"])
    singles, whole = (sum(times[name]) / flags.repeats for name in ("single", "whole"))
    yield [f"Adapter in dp: `{flags.architecture}`, {size} pixels", "ms", "against, ms", "ratio"]
    for name, one, other in (
        ("one image a call: the slowest call against the median", slowest, median),
        (f"{count} single calls against one call of {count}", singles, whole),
    ):
        yield [name, f"{one:,.1f}", f"{other:,.1f}", f"{one / other:.2f} ×"]


def measure(
    flags: argparse.Namespace, ours: list[Case], peers: Sequence[tuple[str, Case]] = (), warm_ups: int = 0
) -> list[Measured]:
    sides = [(sys.executable, "ours.py", case) for case in ours] + [(flags.peer_python, *peer) for peer in peers]
    groups = [[side] for side in sides] if flags.one_at_a_time else [sides]
    return [found for group in groups for found in in_turns(group, flags.repeats, max(warm_ups, flags.warm_ups))]


def check_same_update(ours: Measured, peer: Measured, case: Case, name: str) -> float:
    if not (distance := ours.distance_to(peer)) < (1e-3 if case.dtype == "float32" else 0.2):
        sys.exit(f"Error: our update and the peer's ({name}) differ by {distance:.1e} for {case.method}, {case.mode}.")
    return distance


def _against(flags: argparse.Namespace, case: Case, splits: list[tuple[str, int | None]]) -> Rows:
    """Our row, and one for each peer with its microbatch. The speed-up that counts, over the fastest, is in bold."""
    ours, *peers = measure(flags, [case], [(script, case._replace(microbatch=size)) for script, size in splits])
    title = case.method if case.mode == "dp" else f"{case.method}, {case.mode}, {ours.kept} of {case.batch_size} kept"
    yield [title, "ours", *_costs(ours), "", ""]
    for (script, size), peer in zip(splits, peers, strict=True):
        name = script.removesuffix("_peer.py") + (f", in {size}s" if size else "")
        distance = check_same_update(ours, peer, case, name)
        bold = "**" * (peer is min(peers, key=lambda other: other.median))
        yield ["", name, *_costs(peer), f"{bold}{peer.median / ours.median:.2f} ×{bold}", f"{distance:.0e}"]


def _microbatch(flags: argparse.Namespace, base: Case, script: str) -> int:
    """The one that was given for this peer, or else the fastest. It is searched for once."""
    flag = "compiled_microbatch" if script == _COMPILED else "peer_microbatch"
    if not getattr(flags, flag):
        batch = min(base.batch_size, flags.search_batch)
        sizes = sorted({size for size in (1, 2, 4, 8, 16, 32, batch) if size <= batch})
        sides = [(flags.peer_python, script, base._replace(batch_size=batch, microbatch=size)) for size in sizes]
        times = {
            size: round(found.median / batch, 3)
            for size, found in zip(sizes, in_turns(sides, 1, flags.warm_ups), strict=True)
        }
        print(f"{script}'s ms an image, by --{flag}: {times}")
        setattr(flags, flag, min(times, key=times.__getitem__))
    return getattr(flags, flag)


def _costs(found: Measured) -> list[str]:
    on_device = f" + {found.device_peak_mb:,.0f} on the device" if found.device_peak_mb else ""
    return [
        str(found),
        f"{found.peak_mb:,.0f}{on_device}",
        f"{found.compile_seconds:.1f}" if found.compile_seconds else "",
    ]
