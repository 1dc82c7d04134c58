"""The plot of accuracy along the stream, with its domains named."""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from dptta_jax.reporting import canvas
from dptta_jax.reporting.collect import Comparison
from dptta_jax.reporting.plots import Arms, by_method
from dptta_jax.reporting.scores import mean_curve
from dptta_jax.storage.results import Results


def stream_plot(comparison: Comparison) -> bytes | None:
    """Shows every arm. The smaller ε is, the paler its line."""
    budgets = sorted({arm.epsilon for arm in comparison.arms if arm.mode == "dp"}, reverse=True)

    def draw(arms: Arms, axes: Axes) -> None:
        for arm, runs in arms.items():
            ends, top1 = mean_curve(runs)
            middles = ends - np.diff([0, *ends]) / 2  # so that a window stands under its own domain
            rank = budgets.index(arm.epsilon) if arm.mode == "dp" else 0
            style: dict[str, Any] = {"color": canvas.colour(arm), "alpha": 1 - 0.7 * rank / len(budgets or [0])}
            if arm.mode == "dp" or len(top1) == 1:
                style |= {
                    "marker": canvas.MARKERS[rank % len(canvas.MARKERS)],
                    "ms": 4,
                    "markevery": len(top1) // 8 + 1,
                }
            axes.plot(middles, top1, ls=canvas.DASHES.get(arm.mode, "-"), lw=1.2, label=arm.mode_name, **style)
        _name_stretches(axes, stretches(comparison.sample))
        canvas.label_stream_axes(axes)

    return by_method(comparison.best_variants(), draw, columns=2, inches=(5.4, 4.6))


def stretches(run: Results) -> list[tuple[str, int]]:
    """The parts of the stream, each with its count of images: domains, or rounds where those are too many."""
    data, parts = run["config"]["data"], [(domain["name"], domain["images"]) for domain in run["domains"]]
    if data["order"] == "mixed":
        return []
    if data["order"] == "gradual":  # whose names end in the severity
        ramps = itertools.groupby(parts, lambda part: part[0].partition("/")[0])
        parts = [(name, sum(images for _, images in ramp)) for name, ramp in ramps]
    if len(parts) > canvas.MOST_NAMES and data["rounds"] > 1:
        images = sum(images for _, images in parts) // data["rounds"]
        parts = [(f"round {number + 1}", images) for number in range(data["rounds"])]
    return parts


def _name_stretches(axes: Axes, parts: list[tuple[str, int]]) -> None:
    if not parts:
        return
    edges, every = np.cumsum([0, *(images for _, images in parts)]), math.ceil(len(parts) / canvas.MOST_NAMES)
    for edge in edges[1:-1] if every == 1 else ():
        axes.axvline(edge, color="#e4e4e4", linewidth=0.8, zorder=0)
    axes.set_xlim(0, edges[-1])
    top, names = axes.secondary_xaxis("top"), [canvas.short(name) for name, _ in parts]
    slant: dict[str, Any] = {"rotation": 50, "ha": "left", "rotation_mode": "anchor"} if len(parts) > 2 else {}
    top.set_xticks(((edges[:-1] + edges[1:]) / 2)[::every], names[::every], fontsize=8, **slant)
    top.tick_params(length=2 * (every > 1))
    top.spines["top"].set_visible(False)
