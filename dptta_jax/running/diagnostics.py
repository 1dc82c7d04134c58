"""Writes `diagnostics.csv`: each image's loss and gradient norm. They come from raw images, so they are not private."""

import csv
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dptta_jax.data.order import PADDING
from dptta_jax.running import outputs
from dptta_jax.running.trial import Trial
from dptta_jax.tables import as_text

COLUMNS = ("domain", "file", "kept", "clipped", "loss", "gradient_norm")
_SAMPLE = 1000  # pairs that `results.json` keeps for a scatter plot


def write_diagnostics(trial: Trial, chunks: Iterable[np.ndarray], path: Path) -> dict[str, Any]:
    """Returns their summary."""
    wanted = [outputs.READ, outputs.KEPT, outputs.CLIPPED, outputs.LOSS, outputs.GRADIENT_NORM]
    slots, stream = np.concatenate([chunk[..., wanted] for chunk in chunks]), trial.stream
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        for batch in zip(stream.visit, stream.item, slots, strict=True):
            for visit, item, (_, kept, clipped, *numbers) in zip(*(part.tolist() for part in batch), strict=True):
                if visit != PADDING:
                    name, domain = stream.visits[visit]
                    cells = ("" if math.isnan(number) else f"{number:.6g}" for number in numbers)
                    writer.writerow((as_text(name), as_text(domain.files[item]), int(kept), int(clipped), *cells))
    return _summary(slots, by_batch=trial.config.mode == "batch_clip")


def _summary(slots: np.ndarray, by_batch: bool) -> dict[str, Any]:
    """`percent_clipped` is of the kept images, or of the batches."""
    import scipy.stats  # slow to import

    read, kept, clipped, loss, norm = np.moveaxis(slots, -1, 0)
    measured = np.isfinite(loss) & np.isfinite(norm)
    loss, norm = loss[measured], norm[measured]
    both_vary = len(loss) > 1 and np.ptp(loss) > 0 and np.ptp(norm) > 0
    shown = np.linspace(0, len(loss) - 1, min(_SAMPLE, len(loss))).astype(int)
    return {
        "private": False,
        "percent_kept": _percent(kept[read > 0]),
        "percent_clipped": _percent(clipped.any(1) if by_batch else clipped[kept > 0]),
        "rank_correlation": float(scipy.stats.spearmanr(loss, norm).statistic) if both_vary else None,
        "sample": {
            name: [float(f"{value:.4g}") for value in values[shown]]
            for name, values in (("loss", loss), ("gradient_norm", norm))
        },
    }


def _percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean(dtype=np.float64)) if flags.size else None
