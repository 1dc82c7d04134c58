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
    """Shows the baselines, and the smallest and largest ε."""

    def draw(arms: Arms, axes: Axes) -> None:
        budgets = [arm.epsilon for arm in arms if arm.mode == "dp"] or [math.inf]
        for arm, runs in arms.items():
            if arm.mode != "dp" or arm.epsilon in (min(budgets), max(budgets)):
                ends, top1 = mean_curve(runs)
                middles = ends - np.diff([0, *ends]) / 2  # so that a window stands under its own domain
                dashes = canvas.DASHES.get(arm.mode, "-" if arm.epsilon == min(budgets) else (0, (1, 1)))
                marker = "o" * (len(top1) == 1)
                axes.plot(
                    middles, top1, color=canvas.colour(arm), ls=dashes, lw=1.2, marker=marker, label=arm.mode_name
                )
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
