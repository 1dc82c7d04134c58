"""A run's results as sentences and tables, for the screen and for the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from dptta_jax.errors import listed
from dptta_jax.health.assessment import NEARLY_ALL
from dptta_jax.screen import aligned, counted, labelled
from dptta_jax.verdict.intervals import LEVEL

Record = Mapping[str, Any]
TIMING = {
    "online": "online: each image was predicted before it was learnt from",
    "final": "final: every image was predicted by the finished model",
}
_GIVE_LABELS = "To learn whether the model is better, label about 100 other images and name them in check_data."
_ON_SCREEN = 5  # classes, at most


def verdict_lines(results: Record) -> list[str]:
    """The last that a run prints."""
    found = results.get("comparison")
    rows = class_rows(found) if found and found["by_class"] and len(found["by_class"]["names"]) <= _ON_SCREEN else []
    if results.get("config", {}).get("mode") == "source":
        return ["", aligned([row[:-1] for row in rows])] if rows else []
    word, sentences = verdict_of(results)
    return [*(["", aligned(rows)] if rows else []), "", labelled("Verdict", f"{word}: {sentences[0]}", *sentences[1:])]


def verdict_of(results: Record) -> tuple[str, list[str]]:
    """One word, and the sentences that explain it. Any advice comes last."""
    if found := results.get("comparison"):
        word, sentences = found["verdict"], _explained(found)
    elif results.get("mean_top1") is not None:
        word, sentences = "none", ["the source model did not predict these images, so they cannot be compared."]
    else:
        word, sentences = "none", ["accuracy is unknown, since no image has a label.", _GIVE_LABELS]
    is_proven = word == "better" and found and found.get("predictions") != "online"
    if word == "worse":
        sentences.append("The adapted model is worse: the source model is the one to deploy.")
    elif (results.get("health") or {}).get("status") == "warning" and not is_proven:
        sentences.append("Health has a warning, so keep the source model for now.")
    return word, sentences


def _explained(found: Record) -> list[str]:
    where = "check images" if found.get("scored_on") == "check_data" else "labelled images"
    change = _change(found["source_top1"], found["adapted_top1"], found["interval"])
    sentences = [f"top-1 {change} on {found['images']:,} {where}."]
    if by_class := found["by_class"]:
        sentences += _by_class(by_class, always=bool(found["reason"]))
    sentences += [found["reason"]] * bool(found["reason"])
    if more := found["more_labels"]:
        sentences[-1] += f" About {more:,} more would settle it."
    if found.get("predictions") == "online":
        sentences.append("These scores are online. To score the finished model itself, give check_data.")
    return sentences


def cost_of_choosing(comparison: Record) -> str:
    if comparison.get("scored_on") == "stream":
        return "Choosing a model by the verdict is not covered by ε, since it reads these images without noise."
    return "Choosing a model by the verdict costs the adapted images no ε. The check images are not protected."


def about_scores(results: Record) -> str:
    if results["config"]["mode"] == "source":
        return "Accuracy in percent."
    compared, scored = (
        (results.get("stream_comparison") or {}).get("images"),
        sum(d["scored"] for d in results["domains"]),
    )
    sample = f" Source and gain are of a sample of {compared:,} images." if compared and compared < scored else ""
    return f"Top-1 in percent, {TIMING[results['predictions']]}.{sample}"


def domain_rows(results: Record) -> list[list[str]]:
    """A table, with its header."""
    domains, columns = list(results["domains"]), {"top1": "top-1"}
    if results["config"]["mode"] != "source" and results.get("mean_gain") is not None:
        columns = {"source_top1": "source", "top1": "adapted", "gain": "gain"}
    if any(domain["top5"] is not None for domain in domains):
        columns["top5"] = "top-5" if len(columns) == 1 else "adapted top-5"
    rows = [[one["name"], f"{one['images']:,}", *(_cell(one[key], key) for key in columns)] for one in domains]
    mean = ["mean", "", *(_cell(results.get(f"mean_{key}"), key, blank="") for key in columns)]
    return [["domain", "images", *columns.values()], *rows, *[mean] * (len(rows) > 1)]


def phase_rows(results: Record) -> list[list[str]]:
    phases = results["phases"]
    if results.get("predictions") == "final":
        rows = [[one["name"], one["outcome"], f"{one['share']:.0%}"] for one in phases]
        return [["phase", "outcome", "share of the budget"], *rows]
    # Online, rounds read different images, so each has the whole budget.
    rows = [[one["name"], one["outcome"], str(one["times_kept"])] for one in phases]
    return [["phase", "last outcome", "times kept"], *rows]


def phase_notes(results: Record) -> list[str]:
    return list(dict.fromkeys(phase["note"] for phase in results["phases"] if phase.get("note")))


def class_rows(comparison: Record) -> list[list[str]]:
    by_class = comparison["by_class"]
    models = [by_class["source"], by_class["adapted"]]
    rows = [["recall", "check " * (comparison.get("scored_on") == "check_data") + "images", "source", "adapted"]]
    for number, (name, count) in enumerate(zip(by_class["names"], by_class["images"], strict=True)):
        rows.append([name, f"{count:,}", *(f"{one['recall'][number]:.1f}" if count else "-" for one in models)])
    rows.append(["balanced accuracy", "", *(f"{one['balanced_accuracy']:.1f}" for one in models)])
    if any(one["auc"] is not None for one in models):
        rows.append(["AUC", "", *("-" if one["auc"] is None else f"{one['auc']:.3f}" for one in models)])
    return rows


def health_lines(health: Record | None) -> list[str]:
    if not health:
        return []
    warnings = [labelled("Warning", reason) for reason in health["reasons"]]
    return [labelled("Health", f"{health['status']}: {health_figures(health)}"), *warnings]


def health_figures(health: Record) -> str:
    if health["status"] == "unknown" or not health["images"]:
        return f"a sample of {counted(health['images'], 'prediction')} is too small to show a collapse."
    figures = (
        f"of the last {health['images']:,} predictions, {health['largest_class_share']:.0%} are of one class and "
        f"{health['agreement_with_source']:.0%} agree with the source."
    )
    if health["status"] == "ok" and health["largest_class_share"] >= NEARLY_ALL and not health.get("expected_share"):
        figures += " That is sound only if the images are mostly of that class too."
    if rollbacks := health.get("rollbacks"):
        figures += f" The guard made {counted(rollbacks, 'rollback')} to the source model."
    return figures


def _by_class(by_class: Record, always: bool) -> list[str]:
    """Balanced accuracy, where it is not just top-1 again; and the classes of which the labels say nothing."""
    counts = [count for count in by_class["images"] if count]
    before, after = (by_class[model]["balanced_accuracy"] for model in ("source", "adapted"))
    is_telling = max(counts) > min(counts) * (1 if always else 2)
    absent = [name for name, count in zip(by_class["names"], by_class["images"], strict=True) if not count]
    return [
        *[f"Balanced accuracy {_change(before, after, by_class['interval'])}."] * is_telling,
        *[f"No image is labelled {listed(absent, 3)}, so a loss there would not show."] * bool(absent),
    ]


def _cell(value: float | None, key: str, blank: str = "-") -> str:
    return blank if value is None else f"{value:{'+' * (key == 'gain')}.2f}"


def _change(before: float, after: float, interval: Sequence[float]) -> str:
    low, high = interval
    return f"{before:.1f} → {after:.1f}, {after - before:+.1f} points ({LEVEL:.0%} interval {low:+.1f} to {high:+.1f})"
