import csv

import numpy as np
import pytest
import scipy.stats

from dptta_jax import UserError
from tests import helpers


def diagnosed(workdir, fields):
    summary = helpers.run(workdir, fields | {"diagnostics": True})["diagnostics"]
    with (workdir / "diagnostics.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return summary, {name: np.array([float(row[name]) for row in rows]) for name in list(rows[0])[2:]}


@pytest.fixture(scope="module")
def medians(tmp_path_factory, tiny):
    _, found = diagnosed(tmp_path_factory.mktemp("plain"), tiny | {"mode": "plain"})
    return {name: float(np.median(values)) for name, values in found.items()}


def test_diagnostics_are_opt_in_marked_and_change_nothing(tmp_path, tiny, capsys):
    fields = tiny | {"noise_seed": 0}
    assert helpers.run(tmp_path / "off", fields)["diagnostics"] is None
    assert not (tmp_path / "off/diagnostics.csv").exists()
    summary, found = diagnosed(tmp_path / "on", fields)
    helpers.assert_same_run(tmp_path / "off", tmp_path / "on", 1e-6)
    assert summary["private"] is False and "not private" in capsys.readouterr().out
    assert not any("diagnostics" in path.name for path in (tmp_path / "on/model").iterdir())

    entropies = [float(row["entropy"]) for row in helpers.rows(tmp_path / "on")]
    np.testing.assert_allclose(found["loss"], entropies, atol=1e-5)  # Tent's loss
    expected = scipy.stats.spearmanr(found["loss"], found["gradient_norm"]).statistic
    assert summary["rank_correlation"] == pytest.approx(expected, abs=1e-3)


def test_the_share_clipped_is_of_images_or_of_batches(tmp_path, tiny, medians):
    summary, found = diagnosed(tmp_path / "dp", tiny | {"clip_norm": medians["gradient_norm"]})
    np.testing.assert_array_equal(found["clipped"], found["gradient_norm"] > medians["gradient_norm"])
    assert 0 < summary["percent_clipped"] == pytest.approx(100 * found["clipped"].mean()) and not found["clipped"].all()
    for clip_norm, share in ((1e-6, 100), (1e6, 0)):
        summary, _ = diagnosed(tmp_path / str(share), tiny | {"mode": "batch_clip", "clip_norm": clip_norm})
        assert summary["percent_clipped"] == share


@pytest.mark.parametrize("column", ["gradient_norm", "loss"])
def test_a_limit_drops_the_images_above_it_and_is_refused_in_dp(tmp_path, tiny, medians, column):
    limit, value = f"max_{column}", medians[column]
    summary, found = diagnosed(tmp_path, tiny | {"mode": "plain", limit: value})
    np.testing.assert_array_equal(found["kept"], found[column] <= value)
    assert 0 < summary["percent_kept"] < 100
    with pytest.raises(UserError, match=f"{limit} is a filter"):
        helpers.plan(tiny | {limit: value})
