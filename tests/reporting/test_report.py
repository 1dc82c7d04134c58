import copy
import csv
import re
import shutil
import statistics

import pytest
from matplotlib.figure import Figure

from dptta_jax import UserError, report
from dptta_jax.data.catalog import CORRUPTIONS
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.privacy.accounting import composed_epsilon
from dptta_jax.reporting import canvas
from dptta_jax.reporting.collect import comparisons, read_workdirs
from dptta_jax.reporting.page import report_files
from dptta_jax.reporting.tables import best_variants
from tests import helpers


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("sweep")
    helpers.run_sweep(folder, tiny, {"mode": "source,dp", "epsilon": "1,10", "seed": "0,1"})
    return folder


@pytest.fixture
def runs(workdir):
    return read_workdirs([str(workdir)])[0]


def test_writes_tables_plots_and_a_self_contained_page(tmp_path, workdir, runs):
    report.main([str(workdir), str(workdir), f"--out={tmp_path}"])
    tables = {f"{name}.{kind}" for name in ("accuracy", "corruptions") for kind in ("md", "csv", "tex")}
    assert {path.name for path in tmp_path.iterdir()} == tables | {"epsilon.png", "stream.png", "index.html"}
    cells = {row["column"]: row for row in csv.DictReader((tmp_path / "accuracy.csv").read_text().splitlines())}
    top1 = [run["mean_top1"] for run in runs if run["config"]["epsilon"] == 1]
    assert list(cells) == ["source", "ε = 1", "ε = 10"] and cells["ε = 1"]["runs"] == "2"
    assert float(cells["ε = 1"]["mean_top1"]) == pytest.approx(statistics.mean(top1))
    assert float(cells["ε = 1"]["std"]) == pytest.approx(statistics.stdev(top1), abs=1e-4)
    page = (tmp_path / "index.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 2 and "(paper)" not in page
    assert f"ε = {composed_epsilon([8.449358, 1.082174] * 2, 1e-6):.4g}" in page


def test_reads_a_partial_sweep(tmp_path, workdir, capsys):
    shutil.rmtree(sorted(shutil.copytree(workdir, tmp_path / "part").glob("trials/*"))[-1])
    report.main([str(tmp_path / "part")])
    printed = capsys.readouterr().out
    assert "Not finished: 1" in printed and "(n = 1)" in printed


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run["config"].update(setting="episodic"),
        lambda run: run["config"].update(batch_size=1),
        lambda run: run["config"]["data"].update(preprocess="native"),
        lambda run: run["domains"].pop(),
        lambda run: run.update(weights_sha256="other"),
        lambda run: run.update(data_sha256="other"),
    ],
)
def test_different_protocols_are_never_put_together(runs, change):
    change(runs[-1])
    assert [sum(map(len, comparison.arms.values())) for comparison in comparisons(runs)] == [5, 1]


def test_different_step_sizes_are_never_averaged(runs):
    runs[-1]["config"]["learning_rate"] = 7
    assert sorted(arm.variant for arm in comparisons(runs)[0].arms) == ["", "", "learning_rate=0.05", "learning_rate=7"]


@pytest.mark.parametrize(
    ("clip_norms", "expected"),
    [((1, 2), ["clip_norm=1", "clip_norm=2"]), ((1, 1), ["learning_rate=3", "learning_rate=7"])],
)
def test_a_tuned_step_size_is_named_only_where_nothing_else_sets_runs_apart(runs, clip_norms, expected):
    for run, rate, clip_norm in zip(runs[-2:], (3, 7), clip_norms, strict=True):
        run["config"] |= {"tuning_rates": "3,7", "learning_rate": rate, "clip_norm": clip_norm}
    assert [arm.variant for arm in comparisons(runs[-2:])[0].arms] == expected


@pytest.mark.parametrize("values", [(0.01, 100), (2, 7)])
def test_a_log_axis_is_labelled_with_plain_numbers(values):
    axes = Figure().subplots()
    axes.scatter(values, values)
    canvas.log_y_axis(axes)
    labels = [float(label.get_text()) for label in axes.get_yticklabels(which="both") if label.get_text()]
    assert sum(values[0] <= label <= values[1] for label in labels) >= 2


def test_the_papers_figures_appear_only_under_its_protocol(runs):
    run = runs[-1]
    run["config"] |= {"model": PAPER_MODEL, "batch_size": 64}
    run["config"]["data"]["severity"], run["num_classes"] = 5, 1000
    run["domains"] = [{"name": name, "images": 50_000, "scored": 50_000, "top1": 50.0} for name in CORRUPTIONS]
    generated = copy.deepcopy(run)
    generated["data"]["kind"] = "generated"
    assert "62.2" in report_files([run], 0)[1] and "(paper)" not in report_files([generated], 0)[1]


def test_names_stay_text_in_every_format(runs):
    runs[-1]["config"]["method"]["name"] = r"=1|<script>$\x_%"
    files, _ = report_files(runs[-1:], 0)
    assert b"<script>" not in files["index.html"] and b"\n'=1|" in files["accuracy.csv"]
    assert rb"=1\|\<script\>" in files["accuracy.md"] and rb"\$\textbackslash{}x\_\%" in files["accuracy.tex"]


def test_a_folder_that_is_no_workdir_is_refused(tmp_path):
    with pytest.raises(UserError, match="not the workdir"):
        report.main([str(tmp_path)])


@pytest.mark.parametrize(
    ("fields", "grid", "expected"),
    [
        ({"diagnostics": True}, {"mode": "batch_clip,clip", "clip_norm": "0.1,1"}, {"clip_norm", "gradients"}),
        ({"mode": "plain"}, {"max_loss": "None,1,2"}, {"max_loss"}),
        (
            {"data.rounds": 2},
            {"mode": "plain,clip", "learning_rate": "0.1,1"},
            {"learning_rate", "stability", "clipping"},
        ),
        ({"trials_per_wave": 1}, {"mode": "plain,dp"}, {"time", "epsilon"}),
    ],
)
def test_the_plots_follow_what_a_sweep_varies(tmp_path, tiny, fields, grid, expected):
    helpers.run_sweep(tmp_path, tiny | fields, grid, "--report")
    assert {path.stem for path in tmp_path.glob("report/*.png")} == expected | {"stream"}


def test_a_filtered_run_never_passes_for_its_mode(runs):
    runs[-1]["config"] |= {"mode": "plain", "epsilon": None, "max_loss": 1.0}
    [comparison] = comparisons(runs)
    assert [arm.variant for arm in comparison.arms if arm.mode == "plain"] == ["max_loss=1.0"]
    assert {arm.mode for arm in best_variants(comparison)} == {"source", "dp"}
