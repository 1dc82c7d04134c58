"""What all plots share: a grid of panels with one legend, and a colour for each mode."""

import io
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from dptta_jax.reporting.collect import Arm

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
_COLOURS = {
    "correlated": "#0072B2", "independent": "#D55E00", "clip": "#009E73", "batch_clip": "#E69F00", "plain": "#CC79A7",
    "source": "#555555",
}  # fmt: skip
DASHES = {"source": ":", "plain": "-.", "batch_clip": (0, (6, 3)), "clip": "--"}
MARKERS = "os^Dv<>"
MOST_NAMES = 20  # that fit along an axis
_LONGEST_NAME = 24


def colour(arm: Arm) -> str:
    return _COLOURS[arm.noise or arm.mode]


def short(name: str) -> str:
    """One line that leaves the plot its room. Names that are alike mostly differ at one end."""
    name, half = " ".join(name.split()), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def render(
    panels: Mapping[str, Callable[[Axes], None]],
    columns: int = 3,
    sharey: bool = True,
    inches: tuple[float, float] = (3.6, 3.6),
) -> bytes:
    """A PNG with a panel of `inches` under each title."""
    columns, rows = min(len(panels), columns), math.ceil(len(panels) / columns)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # the tables have such names
        figure = Figure(figsize=(inches[0] * columns + 4, inches[1] * rows), layout="constrained")
        grid = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
        legend: dict[str, Any] = {}
        for axes, (title, draw) in zip(grid, panels.items(), strict=False):
            draw(axes)
            axes.set_title(title)
            legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        for axes in grid[len(panels) :]:
            axes.set_visible(False)
        if legend:
            figure.legend(list(legend.values()), list(legend), loc="outside right center", frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=120)
    return image.getvalue()


def draw_level(axes: Axes, arm: Arm, value: float, label: str) -> None:
    axes.axhline(value, color=colour(arm), linestyle=DASHES.get(arm.mode, "-"), linewidth=1.3, label=label)


def log_ticks(axes: Axes, values: set[float], label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    axes.set_xticks(sorted(values), [f"{value:.3g}" for value in sorted(values)], rotation=45 * (len(values) > 7))
    axes.minorticks_off()


def log_y_axis(axes: Axes) -> None:
    """Matplotlib's own labels for a log axis are mathematics, which is switched off so that names stay text."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    low, high = axes.get_ylim()
    axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else NullFormatter())


def label_stream_axes(axes: Axes) -> None:
    axes.set(xlabel="images seen", ylabel="top-1 in a window (%)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
