"""Plots that set the modes side by side. Each shows an arm's best variant, and is None where it has nothing to show."""

import functools
import math
from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes

from dptta_jax.reporting import canvas
from dptta_jax.reporting.collect import Arm, Comparison
from dptta_jax.reporting.scores import Score, can_compare_times, check_gain, gain, has_one_check, score, step_time
from dptta_jax.storage.results import Results

Arms = dict[Arm, list[Results]]


def epsilon_plot(comparison: Comparison) -> bytes | None:
    return _against_epsilon(comparison, score, "mean top-1 (%)")


def gain_plot(comparison: Comparison) -> bytes | None:
    measure = functools.partial(gain, source=comparison.source)
    is_paired = any(measure(runs) for arm, runs in comparison.arms.items() if arm.mode == "dp")
    return _against_epsilon(comparison, measure, "gain over the source (points)") if is_paired else None


def check_gain_plot(comparison: Comparison) -> bytes | None:
    is_shown = has_one_check(comparison) and any(check_gain(runs) for arm, runs in comparison.arms.items() if arm.noise)
    return _against_epsilon(comparison, check_gain, "gain on the check images (points)") if is_shown else None


def _against_epsilon(
    comparison: Comparison, measure: Callable[[list[Results]], Score | None], label: str
) -> bytes | None:
    budgets = {arm.epsilon for arm in comparison.arms if math.isfinite(arm.epsilon)}

    def draw(arms: Arms, axes: Axes) -> None:
        scores = {arm: found for arm, runs in arms.items() if (found := measure(runs))}
        for noise in sorted({arm.noise for arm in scores if arm.epsilon in budgets}):
            curve = [arm for arm in scores if arm.noise == noise and arm.epsilon in budgets]
            points = [(arm.epsilon, scores[arm].mean, scores[arm].spread or 0) for arm in curve]
            style = {"color": canvas.colour(curve[0]), "marker": "o", "capsize": 3, "label": f"dp, {noise}"}
            axes.errorbar(*zip(*points, strict=True), **style)  # type: ignore[arg-type]
        for arm in scores:
            if arm.mode != "dp":
                canvas.draw_level(axes, arm, scores[arm].mean, arm.mode)
        canvas.log_ticks(axes, budgets, "ε (lower is more private)")
        axes.set_ylabel(label)

    return by_method(comparison.best_variants(), draw) if budgets else None


def clipping_plot(comparison: Comparison) -> bytes | None:
    """What per-sample clipping gains over none, in each domain."""
    arms, names = comparison.best_variants(), [canvas.short(domain["name"]) for domain in comparison.sample["domains"]]
    pairs = [(arm, plain) for arm in arms if arm.mode == "clip" and (plain := arm._replace(mode="plain")) in arms]

    def draw(clip: Arm, plain: Arm, axes: Axes) -> None:
        both = [(score(arms[clip], domain), score(arms[plain], domain)) for domain in [*range(len(names)), None]]
        gains = [one.mean - other.mean if one and other else math.nan for one, other in both]
        axes.bar(range(len(gains)), gains, color=[canvas.colour(clip if bar > 0 else plain) for bar in gains])
        axes.set_xticks(range(len(gains)), [*names, "mean"], rotation=60, ha="right", rotation_mode="anchor")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_ylabel("clip − plain (points)")

    panels = {pair[0].method: functools.partial(draw, *pair) for pair in pairs}
    return canvas.render(panels) if panels and len(names) <= canvas.MOST_NAMES else None


def gradients_plot(comparison: Comparison) -> bytes | None:
    def draw(arm: Arm, found: Results, axes: Axes) -> None:
        axes.scatter(found["sample"]["loss"], found["sample"]["gradient_norm"], 5, canvas.colour(arm), alpha=0.4)
        axes.set(xlabel=f"loss (rank correlation {found['rank_correlation']:.2f})", ylabel="gradient norm")
        canvas.log_y_axis(axes)

    panels = {
        arm.name: functools.partial(draw, arm, found)
        for arm, runs in comparison.best_variants().items()
        if (found := runs[0]["diagnostics"]) and found["rank_correlation"] is not None
    }
    return canvas.render(panels, sharey=False) if panels else None


def time_plot(comparison: Comparison) -> bytes | None:
    def draw(arms: Arms, axes: Axes) -> None:
        for position, (arm, runs) in enumerate(arms.items()):
            found = step_time(runs)
            axes.bar(position, found.mean, yerr=found.spread, color=canvas.colour(arm), label=arm.mode_name)
        axes.set(xticks=[], ylabel="ms a batch")

    return by_method(comparison.best_variants(), draw) if can_compare_times(comparison) else None


def by_method(arms: Arms, draw: Callable[[Arms, Axes], None], **layout: Any) -> bytes | None:
    """A panel for each method, each with the source model."""
    methods = sorted({arm.method for arm in arms} - {""}) or [""]
    own = {method: {arm: runs for arm, runs in arms.items() if arm.method in (method, "")} for method in methods}
    return (
        canvas.render({method: functools.partial(draw, own[method]) for method in methods}, **layout) if arms else None
    )
