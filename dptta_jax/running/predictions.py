"""Writes `predictions.csv`, and scores the predictions on the way."""

import csv
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax.data.labels.classes import NO_LABEL
from dptta_jax.data.loader import read_image
from dptta_jax.data.order import PADDING
from dptta_jax.running import outputs
from dptta_jax.running.trial import Trial
from dptta_jax.tables import as_text

COLUMNS = ("domain", "file", "prediction", "confidence", "prediction_name", "entropy", "label", "error")
_CURVE_POINTS = 80


@dataclasses.dataclass
class Tally:
    """Values for each slot of the stream."""

    read: np.ndarray
    finite: np.ndarray
    top1: np.ndarray
    top5: np.ndarray
    predicted: np.ndarray  # among the classes in play
    unreadable: list[dict[str, str]]


def write_predictions(trial: Trial, chunks: Iterable[np.ndarray], path: Path) -> Tally:
    stream, model = trial.stream, trial.model
    names = [as_text(name) for name in trial.stream.labelling.classes.names]
    titles = [as_text(visit.name) for visit in stream.visits]
    classes = np.array(trial.classifier.classes or range(trial.classifier.num_classes))
    visits, items, labels = stream.visit.ravel(), stream.item.ravel(), stream.labels.ravel()
    read, finite, top1, top5 = np.zeros((4, len(visits)), bool)
    predicted, unreadable, span = np.zeros(len(visits), np.int32), [], slice(0, 0)
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for chunk in chunks:
            rows = chunk.reshape(-1, chunk.shape[-1])
            span = slice(span.stop, span.stop + len(rows))
            in_play = rows[:, outputs.TOP].astype(int)
            top, predicted[span] = classes[in_play], in_play[:, 0]
            read[span], finite[span] = rows[:, outputs.READ] > 0, np.isfinite(rows[:, outputs.CONFIDENCE])
            hits = (top == labels[span, None]) & finite[span, None]
            top1[span], top5[span] = hits[:, 0], hits.any(1)
            numbers = (rows[:, outputs.CONFIDENCE], rows[:, outputs.ENTROPY])
            columns = (visits[span], items[span], labels[span], read[span], finite[span], top[:, 0], *numbers)
            for visit, item, label, was_read, is_finite, best, confidence, entropy in zip(
                *(column.tolist() for column in columns), strict=True
            ):
                if visit == PADDING:
                    continue
                name, domain = stream.visits[visit]
                prediction, error = (best, f"{confidence:.6f}", names[best], f"{entropy:.6f}"), ""
                if not was_read:
                    found = read_image(domain, item, model.layout.inputs, trial.config.data.preprocess)
                    error = found if isinstance(found, str) else "could not be read during the run"
                    unreadable.append({"domain": name, "file": domain.files[item], "reason": error})
                elif not is_finite:
                    error = "the model's output is not finite"
                cells = ("",) * 4 if error else prediction
                known = "" if label == NO_LABEL else label
                writer.writerow((titles[visit], as_text(domain.files[item]), *cells, known, error and as_text(error)))
    return Tally(read, finite, top1, top5, predicted, unreadable)


def scores(trial: Trial, tally: Tally) -> dict[str, Any]:
    """Accuracies are in percent, over the images that were read and have a label."""
    visits = trial.stream.visit.ravel()
    scored = tally.read & (trial.stream.labels.ravel() != NO_LABEL)

    def percent(hits: np.ndarray, where: np.ndarray) -> float | None:
        return 100 * float(hits[where].mean()) if where.any() else None

    domains: list[dict[str, Any]] = []
    for number, visit in enumerate(trial.stream.visits):
        own = visits == number
        counts = {"images": own, "scored": own & scored, "unreadable": own & ~tally.read}
        accuracy = {"top1": percent(tally.top1, own & scored), "top5": percent(tally.top5, own & scored)}
        domains.append({"name": visit.name} | {key: int(flags.sum()) for key, flags in counts.items()} | accuracy)
    top1 = [domain["top1"] for domain in domains if domain["top1"] is not None]

    slots = np.flatnonzero(visits != PADDING)
    windows = np.array_split(slots, max(1, min(_CURVE_POINTS, len(slots) // 200)))
    ends = np.cumsum([len(window) for window in windows]).tolist()
    curve = {"images": ends, "top1": [percent(tally.top1[window], scored[window]) for window in windows]}
    return {"domains": domains, "mean_top1": float(np.mean(top1)) if top1 else None, "curve": curve}
