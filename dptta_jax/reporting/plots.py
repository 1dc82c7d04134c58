"""The report's plots, as PNG: a panel for each method."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from dptta_jax.reporting.collect import Arm, Comparison
from dptta_jax.reporting.tables import Score, arm_name, score

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
_COLOURS = {
    "correlated": "#0072B2", "independent": "#D55E00", "clip": "#009E73", "batch_clip": "#E69F00", "plain": "#CC79A7",
    "source": "#555555",
}  # fmt: skip
_DASHES = {"source": ":", "plain": "-.", "batch_clip": (0, (6, 3)), "clip": "--"}


def epsilon_plot(comparison: Comparison) -> bytes:
    """Where a cell has several variants, this shows the best."""

    def draw(axes: Axes, arms: Sequence[Arm]) -> None:
        curves: dict[str, dict[float, Score]] = defaultdict(dict)
        for arm in arms:
            if (found := score(comparison.arms[arm])) and (arm.mode != "dp" or math.isfinite(arm.epsilon)):
                curve = curves[arm.noise or arm.mode]
                curve[arm.epsilon] = max(found, curve.get(arm.epsilon, found), key=lambda cell: cell.mean)
        for name, curve in curves.items():
            means, spreads = [cell.mean for cell in curve.values()], [cell.spread or 0 for cell in curve.values()]
            if name in _DASHES:
                axes.axhline(means[0], color=_COLOURS[name], linestyle=_DASHES[name], linewidth=1.3, label=name)
            else:
                axes.errorbar(
                    list(curve), means, spreads, color=_COLOURS[name], marker="o", capsize=3, label=f"dp, {name}"
                )
        ticks = sorted({arm.epsilon for arm in arms if math.isfinite(arm.epsilon)})
        axes.set(xscale="log" if ticks else "linear", xlabel="ε (lower is more private)", ylabel="mean top-1 (%)")
        axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
        axes.minorticks_off()

    return _panels(comparison, draw)


def stream_plot(comparison: Comparison) -> bytes:
    """Shows the baselines and the smallest and largest ε, each in its best variant."""

    def draw(axes: Axes, arms: Sequence[Arm]) -> None:
        budgets = [arm.epsilon for arm in arms if arm.mode == "dp"] or [math.inf]
        scored = sorted((found.mean, arm) for arm in arms if (found := score(comparison.arms[arm])))
        for arm in sorted({arm._replace(variant=""): arm for _, arm in scored}.values()):
            if arm.mode == "dp" and arm.epsilon not in (min(budgets), max(budgets)):
                continue
            runs = comparison.arms[arm]
            top1 = np.array([run["curve"]["top1"] for run in runs], float).mean(0)
            dashes = _DASHES.get(arm.mode, "-" if arm.epsilon == min(budgets) else (0, (1, 1)))
            style: dict[str, Any] = {"color": _COLOURS[arm.noise or arm.mode], "linestyle": dashes, "linewidth": 1.2}
            label = arm_name(arm._replace(method="", variant=""))
            axes.plot(runs[0]["curve"]["images"], top1, marker="o" * (len(top1) == 1), label=label, **style)
        sample = comparison.sample
        if sample["config"]["data"]["order"] != "mixed" and len(sample["domains"]) <= 20:
            for edge in np.cumsum([domain["images"] for domain in sample["domains"][:-1]]):
                axes.axvline(edge, color="#e4e4e4", linewidth=0.8, zorder=0)
        axes.set(xlabel="images seen", ylabel="top-1 in a window (%)")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    return _panels(comparison, draw)


def _panels(comparison: Comparison, draw: Callable[[Axes, Sequence[Arm]], None]) -> bytes:
    methods = sorted({arm.method for arm in comparison.arms} - {""}) or [""]
    columns, rows = min(len(methods), 3), math.ceil(len(methods) / 3)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.6 * columns + 4, 3.6 * rows), layout="constrained")
        panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
        legend: dict[str, Any] = {}
        for axes, method in zip(panels, methods, strict=False):
            draw(axes, [arm for arm in comparison.arms if arm.method in (method, "")])
            axes.set_title(method)
            legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        for axes in panels[len(methods) :]:
            axes.set_visible(False)
        figure.legend(list(legend.values()), list(legend), loc="outside right center", frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=120)
    return image.getvalue()
