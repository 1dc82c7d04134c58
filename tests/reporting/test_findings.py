"""Each finding's grid is one from which the report draws the figures that the manual promises for it."""

import fnmatch
import re

import pytest

from dptta_jax.config.files import read_config
from dptta_jax.config.grid import expand
from dptta_jax.reporting import canvas
from dptta_jax.reporting.page import report_files
from tests.helpers import ROOT
from tests.reporting.runs import DIAGNOSTICS, result


def as_if_run(config):
    run = result(mode=config.mode)
    run["config"] = config.model_dump() | {"epsilon": config.epsilon if config.mode == "dp" else None}
    timing = {"trials_in_wave": config.trials_per_wave or 2, "ms_per_step": 1.0}
    return run | {"timing": timing, "diagnostics": DIAGNOSTICS if config.diagnostics else None}


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs/findings").glob("*.py")))
def test_a_finding_gives_its_figures(name, monkeypatch):
    monkeypatch.setattr(canvas, "render", lambda *_, **__: b"")
    [row] = re.findall(rf"^\| `{name}\.py` \|.*", (ROOT / "docs/sweeps.md").read_text(), re.MULTILINE)
    runs = list(map(as_if_run, expand(*read_config(f"findings/{name}"), {"seed": [0]})))
    files, promised = report_files(runs, 0)[0], re.findall(r"`(\S+\.png)`", row)
    assert promised and all(fnmatch.filter(files, pattern) for pattern in promised), list(files)
