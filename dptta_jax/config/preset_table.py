"""The CSV format of presets."""

import csv
import dataclasses
import io
from collections.abc import Iterable
from pathlib import Path

from dptta_jax.adapt.modes import CLIPPING_MODES
from dptta_jax.config.schema import Config
from dptta_jax.errors import UserError, suggestion
from dptta_jax.methods.registry import METHODS
from dptta_jax.tables import as_text, column_name, read_rows

FORMAT_VERSION = 1
_REQUIRED = {"setting", "method", "mode", "learning_rate"}
_FIELD_OF = {"method": "method.name", "rho": "method.rho", "fisher_alpha": "method.fisher_alpha"}
_FIELD_OF |= {"tuned_on": "tuning_data"}


@dataclasses.dataclass(frozen=True)
class Preset:
    setting: str
    method: str
    mode: str
    learning_rate: float
    clip_norm: float | None = None
    epsilon: float | None = None  # for one appearance at δ = 1e-6: it stands for the σ that was tuned at
    noise: str = "independent"
    batch_size: int = 64
    rho: float | None = None
    fisher_alpha: float | None = None
    tuned_on: str | None = None  # the source of the images that chose it


_COLUMNS = [field.name for field in dataclasses.fields(Preset)]


def read_presets(path: Path) -> list[Preset]:
    def is_header(cells: list[str]) -> bool:
        return set(map(column_name, cells)) >= _REQUIRED

    rows = read_rows(path, is_header)
    start = next((position for position, (_, cells) in enumerate(rows) if is_header(cells)), len(rows))
    if start >= len(rows) - 1:
        raise UserError(f"{path} has no presets under the columns {', '.join(sorted(_REQUIRED))}. Use a sweep's file.")
    header = [column_name(cell) for cell in rows[start][1]]
    presets = []
    for line, cells in rows[start + 1 :]:
        if is_header(cells) or cells[0].startswith("#"):
            continue
        try:
            if any(cells[len(header) :]):
                raise UserError("it has more cells than the header. Write decimals with a point.")
            presets.append(_preset({name: cell for name, cell in zip(header, cells, strict=False) if cell}))
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
    return presets


def _preset(cells: dict[str, str]) -> Preset:
    if cells.get("format_version", "1") not in ("1", "1.0"):
        raise UserError(f"its format is version {cells['format_version']}. Upgrade dptta_jax to read it.")
    for name in {"setting", "mode", "noise"} & set(cells):
        cells[name] = cells[name].lower()
    mode = cells.get("mode")
    needed = _REQUIRED | ({"clip_norm"} if mode in CLIPPING_MODES else set()) | ({"epsilon"} if mode == "dp" else set())
    if missing := needed - set(cells):
        raise UserError(f"it has no {min(missing)}. Fill it in.")
    cells["method"] = _method_name(cells["method"])
    fields = {name: _FIELD_OF.get(name, name) for name in _COLUMNS if name in cells}
    checked = Config().updated({field: cells[name] for name, field in fields.items()}).flat()
    return Preset(**{name: checked[field] for name, field in fields.items()})


def _method_name(cell: str) -> str:
    if ":" in cell:  # a user's own, whose code runs only if a run names it
        return cell.removeprefix("'")
    if column_name(cell) not in METHODS:
        raise UserError(f"there is no method {cell!r}. {suggestion(cell, METHODS)}")
    return column_name(cell)


def presets_csv(scored: Iterable[tuple[Preset, float]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_COLUMNS, "tuning_top1", "format_version"])
    for preset, score in scored:
        cells = [as_text(value) if isinstance(value, str) else value for value in dataclasses.astuple(preset)]
        writer.writerow([*cells, round(score, 2), FORMAT_VERSION])
    return text.getvalue()
