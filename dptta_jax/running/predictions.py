"""Writes `predictions.csv`, and scores the predictions."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dptta_jax.data.labels.classes import NO_LABEL
from dptta_jax.data.loader import read_image
from dptta_jax.data.order import PADDING
from dptta_jax.running import outputs
from dptta_jax.running.source_pass import compared_slots
from dptta_jax.running.trial import Trial
from dptta_jax.tables import as_text
from dptta_jax.verdict.answers import NO_ANSWER, Answers
from dptta_jax.verdict.check_data import labels_in_play

COLUMNS = ("domain", "file", "prediction", "confidence", "prediction_name", "entropy", "label", "error")
SOURCE_COLUMNS = ("source_prediction", "source_confidence", "source_prediction_name")
_FEWEST_FOR_TOP5 = 6  # classes
_CURVE_POINTS = 80


class Tally(NamedTuple):
    """Values for each slot of the stream."""

    read: np.ndarray
    paired: np.ndarray  # the source model has predicted it too
    top5: np.ndarray
    adapted: Answers
    source: Answers


def tally_of(trial: Trial, chunks: Iterable[np.ndarray], source: np.ndarray | None) -> Tally:
    """`source` has the source model's rows, unless the trial's own are those."""
    rows = np.concatenate([chunk.reshape(-1, chunk.shape[-1])[:, : outputs.TOP.stop] for chunk in chunks])
    source, labels = rows if source is None else source, labels_in_play(trial.stream, trial.classifier.classes)
    read, adapted = rows[:, outputs.READ] > 0, _answers(rows)
    top5 = (rows[:, outputs.TOP] == labels[:, None]).any(1) & (adapted.predicted != NO_ANSWER)
    return Tally(read, read & (source[:, outputs.READ] > 0), top5, adapted, _answers(source))


def _answers(rows: np.ndarray) -> Answers:
    confidence = rows[:, outputs.CONFIDENCE]
    predicted = np.where(np.isfinite(confidence), rows[:, outputs.TOP.start], NO_ANSWER).astype(int)
    return Answers(predicted, confidence, rows[:, outputs.ENTROPY])


def write_predictions(trial: Trial, tally: Tally, path: Path) -> list[dict[str, str]]:
    """Returns the files that could not be read."""
    stream, unreadable, names = trial.stream, [], [as_text(name) for name in trial.names]
    titles, classes = [as_text(visit.name) for visit in stream.visits], trial.classifier.classes or range(len(names))

    def cells(predicted: int, confidence: float) -> tuple[Any, ...]:
        return ("",) * 3 if predicted == NO_ANSWER else (classes[predicted], f"{confidence:.6f}", names[predicted])

    by_source = np.where(tally.paired, tally.source.predicted, NO_ANSWER), tally.source.confidence
    columns = (stream.visit, stream.item, stream.labels, tally.read, *tally.adapted, *by_source)
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS + SOURCE_COLUMNS)
        for visit, item, label, was_read, best, confidence, entropy, *source in zip(
            *(column.ravel().data for column in columns), strict=True
        ):
            if visit == PADDING:
                continue
            (name, domain), error = stream.visits[visit], ""
            if not was_read:
                found = read_image(domain, item, trial.model.layout.inputs, trial.config.data.preprocess)
                error = found if isinstance(found, str) else "could not be read during the run"
                unreadable.append({"domain": name, "file": domain.files[item], "reason": error})
            elif best == NO_ANSWER:
                error = "the model's output is not finite"
            own = ("",) * 4 if error else (*cells(best, confidence), f"{entropy:.6f}")
            about = "" if label == NO_LABEL else label, error and as_text(error)
            writer.writerow((titles[visit], as_text(domain.files[item]), *own, *about, *cells(*source)))
    return unreadable


def scores(trial: Trial, tally: Tally) -> dict[str, Any]:
    """Accuracies are in percent, over the images that were read and have a label."""
    visits, labels = trial.stream.visit.ravel(), labels_in_play(trial.stream, trial.classifier.classes)
    scored = tally.read & (labels != NO_LABEL)
    top1, by_source = tally.adapted.predicted == labels, tally.source.predicted == labels
    paired, gains = scored & tally.paired & compared_slots(trial), top1.astype(np.int8) - by_source

    def percent(hits: np.ndarray, where: np.ndarray) -> float | None:
        return 100 * float(hits[where].mean()) if where.any() else None

    def mean(key: str) -> float | None:
        values = [domain[key] for domain in domains if domain[key] is not None]
        return float(np.mean(values)) if values else None

    domains: list[dict[str, Any]] = []
    for number, visit in enumerate(trial.stream.visits):
        own = visits == number
        counts = {"images": own, "scored": own & scored, "unreadable": own & ~tally.read}
        top5 = percent(tally.top5, own & scored) if trial.classifier.num_classes >= _FEWEST_FOR_TOP5 else None
        accuracy = {"top1": percent(top1, own & scored), "top5": top5}
        accuracy |= {"source_top1": percent(by_source, own & paired), "gain": percent(gains, own & paired)}
        domains.append({"name": visit.name} | {key: int(flags.sum()) for key, flags in counts.items()} | accuracy)

    slots = np.flatnonzero(visits != PADDING)
    windows = np.array_split(slots, max(1, min(_CURVE_POINTS, len(slots) // 200)))
    ends = np.cumsum([len(window) for window in windows]).tolist()
    curve = {"images": ends, "top1": [percent(top1[window], scored[window]) for window in windows]}
    means = {f"mean_{key}": mean(key) for key in ("top1", "source_top1", "gain")}
    return {"domains": domains, **means, "curve": curve}
