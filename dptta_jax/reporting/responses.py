"""Plots of how accuracy responds to one setting that a sweep varies. Each is None where the sweep does not."""

import functools
from collections import defaultdict
from collections.abc import Callable

import matplotlib
from matplotlib.axes import Axes

from dptta_jax.config.schema import LIMITS
from dptta_jax.reporting import canvas
from dptta_jax.reporting.collect import Arm, Comparison
from dptta_jax.reporting.scores import Score, mean_curve, recorded, score
from dptta_jax.storage.results import Results

Curves = dict[Arm, dict[float | None, list[Results]]]  # an arm's runs, by the setting's value
_SHARES = {"clip_norm": "clipped"} | dict.fromkeys(LIMITS, "kept")


def response_plot(field: str, comparison: Comparison) -> bytes | None:
    """Top-1 against `field`, and beside it the share that was clipped or kept, if the runs have diagnostics."""
    curves = _curves(comparison, field)
    budgets = sorted({arm.epsilon for arm in curves})

    def draw(method: str, measure: Callable[[list[Results]], Score | None], label: str, axes: Axes) -> None:
        for arm, curve in curves.items():
            found = {x: cell for x, runs in curve.items() if arm.method in (method, "") and (cell := measure(runs))}
            if level := found.pop(None, None):
                canvas.draw_level(axes, arm, level.mean, arm.mode_name)
            if points := sorted((x, cell.mean, cell.spread or 0) for x, cell in found.items()):
                marker = canvas.MARKERS[budgets.index(arm.epsilon) % len(canvas.MARKERS)]
                name = f"{arm.mode_name} with {field}"
                style = {"color": canvas.colour(arm), "marker": marker, "ms": 4, "capsize": 2}
                axes.errorbar(*zip(*points, strict=True), label=name if field in LIMITS else arm.mode_name, **style)  # type: ignore[arg-type]
        values = {x for arm, curve in curves.items() for x in curve if arm.method == method and x is not None}
        if min(values) > 0:
            canvas.log_ticks(axes, values, field)
        axes.set(xlabel=field, ylabel=label)

    share, panels = _SHARES.get(field), {}
    has_shares = share and any(run["diagnostics"] for runs in comparison.arms.values() for run in runs)
    for method in sorted({arm.method for arm, curve in curves.items() if len(set(curve) - {None}) > 1}):
        panels[method] = functools.partial(draw, method, score, "mean top-1 (%)")
        if has_shares:
            measure = functools.partial(recorded, part="diagnostics", name=f"percent_{share}")
            panels[f"{method}: share {share}"] = functools.partial(draw, method, measure, f"{share} (%)")
    return canvas.render(panels, 2 if has_shares else 3, sharey=False) if panels else None


def stability_plot(comparison: Comparison) -> bytes | None:
    """Accuracy in each round of a stream that has several: a panel for each arm, and a line for each learning rate."""
    curves, rounds = _curves(comparison, "learning_rate"), comparison.sample["config"]["data"]["rounds"]
    rates = sorted({rate for curve in curves.values() for rate in curve if rate is not None})

    def draw(arm: Arm, axes: Axes) -> None:
        for rate in (rate for rate in rates if rate in curves[arm]):
            shade = matplotlib.colormaps["viridis"](0.92 * rates.index(rate) / (len(rates) - 1))
            axes.plot(*mean_curve(curves[arm][rate], rounds), color=shade, marker=".", label=f"η = {rate:g}")
        for source in (source for source in curves if source.mode == "source"):
            axes.plot(*mean_curve(curves[source][None], rounds), color=canvas.colour(source), ls=":", label="source")
        canvas.label_stream_axes(axes)

    panels = {arm.name: functools.partial(draw, arm) for arm, curve in curves.items() if len(curve) > 1}
    return canvas.render(panels) if panels and rounds > 1 else None


def _curves(comparison: Comparison, field: str) -> Curves:
    """Where other settings vary too, the best of them. A filtered run counts only for its own filter's field."""
    curves: Curves = defaultdict(dict)
    for arm, runs in comparison.by_rising_accuracy():
        config = runs[0]["config"]
        chosen = field == "learning_rate" and (config["tuning_rates"] or config[field] == "auto")
        if not chosen and all(config[name] is None for name in LIMITS if name != field):
            curves[arm._replace(variant="")][config[field]] = runs
    return dict(sorted(curves.items()))
