"""The configs of the paper's findings are those that their tables were recorded with."""

import runpy

import pytest

from tests.helpers import ROOT


def config_of(name):
    return runpy.run_path(ROOT / f"configs/findings/{name}.py")["get_config"]().to_dict()


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs/findings").glob("*.py")))
def test_a_findings_command_needs_no_further_flags(name):
    assert f"--config=findings/{name} --report\n" in (ROOT / "BENCHMARKS.md").read_text()
    assert config_of(name)["data"]["limit"] == {"time": 1280, "stability": None}.get(name, 1024)


def test_clipping_repeats_arms_of_the_trade_off():
    clipping, trade_off = config_of("clipping"), config_of("trade_off")
    assert clipping.pop("sweep") | {"mode": ["source", "plain", "clip"]} == trade_off.pop("sweep")[0]
    assert clipping == trade_off and clipping["tuning_rates"] == "0.008,0.03,0.12,0.5,2"
    assert (clipping["clip_norm"], clipping["method"]["fisher_alpha"]) == (0.1, 10)
