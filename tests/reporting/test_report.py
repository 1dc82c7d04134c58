import copy
import csv
import itertools
import re

import pytest
from matplotlib.figure import Figure

from dptta_jax import UserError, report
from dptta_jax.data.catalog import CORRUPTIONS
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.privacy.accounting import composed_epsilon
from dptta_jax.privacy.history import history_of, whole_statement
from dptta_jax.privacy.statement import rounded_up
from dptta_jax.reporting import canvas
from dptta_jax.reporting.page import report_files
from dptta_jax.reporting.stream_plot import stretches
from tests import helpers
from tests.reporting.runs import DIAGNOSTICS, SIGMAS, epsilon_sweep, health, result, write_workdir


def cells(content):
    return {row["column"]: row for row in csv.DictReader(content.decode().splitlines())}


def test_writes_tables_plots_and_a_self_contained_page(tmp_path):
    workdir, out = write_workdir(tmp_path, epsilon_sweep()), tmp_path / "out"
    report.main([workdir, workdir, f"--out={out}"])
    tables = itertools.product(("accuracy", "corruptions", "gain", "gain_by_domain"), ("md", "csv", "tex"))
    plots = {"epsilon.png", "gain.png", "stream.png"}
    assert {path.name for path in out.iterdir()} == {*map(".".join, tables), *plots, "index.html"}
    found = cells((out / "accuracy.csv").read_bytes())
    assert list(found) == ["source", "ε = 1", "ε = 10"]
    assert [found["ε = 1"][name] for name in ("mean_top1", "std", "runs")] == ["49.0", "14.1421", "2"]
    page = (out / "index.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3 and "(paper)" not in page
    assert f"ε = {composed_epsilon([*SIGMAS.values()] * 2, 1e-6):.4g}" in page


def test_a_sweep_reports_what_it_has_just_recorded(tmp_path, tiny, figures):
    fields = tiny | {"diagnostics": True, "trials_per_wave": 1}
    source, private = map(helpers.results, helpers.run_sweep(tmp_path, fields, {"mode": "source,dp"}, "--report"))
    found = cells((tmp_path / "report/gain.csv").read_bytes())["ε = 10"]
    assert float(found["mean_gain"]) == pytest.approx(private["mean_top1"] - source["mean_top1"], abs=1e-4)
    assert {path.stem for path in tmp_path.glob("report/*.png")} == {"epsilon", "gain", "stream", "gradients", "time"}
    assert "severity 2" in (tmp_path / "report/index.html").read_text()


def test_gains_are_paired_by_seed(figures):
    runs = [*reversed(epsilon_sweep()), result(99.0, seed=2), result(40.0, mode="source", method__name="eata")]
    files, text = report_files(runs, 0)
    assert [cells(files["gain.csv"])["ε = 10"][name] for name in ("mean_gain", "std", "runs")] == ["2.5", "0.7071", "2"]
    assert re.search(r"\| -1.0 ± 0.0 \| +\+2.5 ± 0.7 \|", text) and "the gain of 1 of these runs" in text
    assert b'"sar, \xce\xb5 = 10, correlated",snow,2.5,' in files["gain_by_domain.csv"]


def test_a_run_with_no_source_run_at_its_seed_has_its_own_gain_and_verdict(figures):
    runs = [
        result(seed=seed) | {"mean_gain": gain, "comparison": {"verdict": verdict, "scored_on": "stream"}}
        for seed, (gain, verdict) in enumerate([(4.0, "better"), (5.0, "better"), (-3.0, "worse")])
    ]
    files, text = report_files(runs, 0)
    assert cells(files["gain.csv"])["ε = 10"]["mean_gain"] == "2.0" and "add runs of mode=source" not in text
    assert re.search(r"\| stream +\| +2 \| +0 \| +1 \|", text)


def test_check_images_alone_give_a_table_and_a_plot_of_the_gain_unless_they_differ(figures):
    def checked(seed, gain, images=100):
        comparison = {"verdict": "better", "scored_on": "check_data", "gain": gain, "images": images}
        return result(seed=seed) | {"mean_top1": None, "comparison": comparison}

    files, _ = report_files([checked(0, 4.0), checked(1, 8.0)], 0)
    assert cells(files["check_gain.csv"])["ε = 10"]["mean_gain"] == "6.0" and "check_gain.png" in files
    assert "check_gain.csv" not in report_files([checked(0, 4.0), checked(1, 8.0, images=300)], 0)[0]


def test_online_and_final_predictions_are_never_averaged_nor_the_better_one_plotted(figures):
    runs = [result(40.0), result(60.0, predictions="final"), result(30.0, mode="source", predictions="online")]
    _, text = report_files(runs, 0)
    assert all(
        re.search(rf"\| sar \({kind}\) .* {top1} \|", text) for kind, top1 in (("online", 40.0), ("final", 60.0))
    )
    assert [axes.get_title() for axes in figures[0].axes] == ["sar (final)", "sar (online)"]
    text = report_files(runs[1:], 0)[1]
    assert "Predictions are final" in text and "online" not in text


def test_phases_are_shown_and_set_recipes_apart():
    def run(seed, **kept):
        return result(None, seed=seed) | {"phases": [{"name": name, "times_kept": n} for name, n in kept.items()]}

    text = report_files([run(0, mix=1, means=0), run(1, mix=1, means=1), run(2, mix=0)], 0)[1]
    assert re.search(r"phases=mix\+means +\| +1 \| +0.5 ± 0.7 \|", text) and re.search(r"phases=mix +\| +0 \(n", text)


@pytest.mark.parametrize("is_private", [True, False])
def test_a_source_that_was_adapted_before_counts_once_in_the_total(is_private):
    first = {"privacy": result(epsilon=1)["privacy"] if is_private else None, "weights_sha256": "first"}
    history = history_of([first, {"privacy": result()["privacy"]}])
    runs = [result(None, seed=seed) | {"history": history, "privacy": whole_statement(history)} for seed in (0, 1)]
    text = report_files(runs, 0)[1]
    total = composed_epsilon([SIGMAS[1], SIGMAS[10], SIGMAS[10]], 1e-6)
    assert (f"ε = {rounded_up(total)}" if is_private else "No run here has a privacy guarantee") in text
    assert "this stage alone" in text and ("these models have none" in text) != is_private


def test_only_an_earlier_reports_files_are_replaced(tmp_path, figures):
    workdir, out = write_workdir(tmp_path, [result(), result(batch_size=1)]), tmp_path / "report"
    out.mkdir()
    for name in ("thesis.tex", "gain.png", "accuracy.md"):
        (out / name).write_text("mine")
    report.main([workdir])
    assert (out / "accuracy-2.md").exists()
    single = [write_workdir(tmp_path / "other", [result()]), f"--out={out}"]
    with pytest.raises(UserError, match="accuracy.md.*--out"):
        report.main(single)
    (out / "accuracy.md").rename(out / "notes.md")
    report.main(single)
    assert {(out / name).read_text() for name in ("thesis.tex", "gain.png", "notes.md")} == {"mine"}
    assert not list(out.glob("*-[12].*"))
    (out / "index.html").write_text("mine")
    with pytest.raises(UserError, match="index.html"):
        report.main(single)


def test_health_shows_counts_as_whole_numbers_and_unknown_as_no_pass():
    runs = [result(None, seed=seed) | health(images=64, rollbacks=seed) for seed in (0, 1)]
    runs[1]["health"]["status"] = "unknown"
    assert re.search(r"\| unknown in 1 of 2 \| +64 \| +0.5 ± 0.7 \|", report_files(runs, 0)[1])


def test_the_stream_plot_has_a_line_of_its_own_for_every_epsilon(figures):
    runs = [result() for _ in range(3)]
    for run, epsilon in zip(runs, (1, 5, 10), strict=True):
        run["config"]["epsilon"] = epsilon
    report_files(runs, 0)
    lines = figures[-1].axes[0].get_legend_handles_labels()[0]
    assert [line.get_label() for line in lines] == [f"ε = {n}, correlated" for n in (1, 5, 10)]
    assert len({(line.get_alpha(), line.get_marker()) for line in lines}) == 3


def test_reads_a_partial_sweep(tmp_path, capsys, figures):
    report.main([write_workdir(tmp_path, epsilon_sweep()[:-1], unfinished=1)])
    printed = capsys.readouterr().out
    assert "Not finished: 1" in printed and "(n = 1)" in printed


def test_runs_without_labels_show_their_health():
    runs = [
        result(None, method__name="auto") | health(largest_class_share=0.2, a_new_figure=3),
        result(None, method__name="auto", seed=1) | health("One class has 80 %.", largest_class_share=0.8),
        result(None, method__name="neo") | health(),
        result(None) | {"health": None},
        result(None, seed=1),
    ]
    files, text = report_files(runs, 0)
    assert set(files) == {"health.md", "health.csv", "health.tex", "index.html"}
    assert re.search(r"\| auto, ε = 10, correlated +\| warning in 1 of 2 \| +0.500 ± 0.424 \| +3 \(n = 1\)", text)
    assert re.search(r"\| neo, ε = 10, correlated +\| ok ", text) and "sar" not in text
    assert all("seed 1: One class has 80 %." in output for output in (text, files["index.html"].decode()))


@pytest.mark.parametrize(
    ("data", "is_said"),
    [
        ({}, False),
        ({"kind": "tfds:imagenet_r"}, False),
        ({"kind": "tfds:imagenet2012_corrupted"}, True),
        ({"kind": "demo:test"}, True),
        ({"kind": "new", "has_severities": False}, False),
        ({"has_severities": True}, True),
    ],
)
def test_severity_is_named_only_where_the_data_has_one(data, is_said):
    run = result(None)
    run["data"] |= data
    assert ("severity" in report_files([run], 0)[1]) == is_said


def test_notes_and_the_weights_tag_are_shown_once():
    new = {"notes": ["Labels are the folders' names."], "weights_tag": "vit.in1k"}
    text = report_files([result(None), result(None, seed=1) | new, result(None, seed=2) | new], 0)[1]
    assert text.count("Labels are the folders' names.") == text.count("vit.in1k") == 1


def test_the_stream_plot_names_each_domain_over_its_images(figures):
    report_files([result(mode="clip")], 0)
    [names] = figures[0].axes[0].child_axes
    assert [(name.get_position()[0], name.get_text()) for name in names.get_xticklabels()] == [
        (200, "fog"),
        (600, "snow"),
    ]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (result(data__order="mixed"), []),
        (result(data__order="gradual", domains=["a/1", "a/2", "a/1#2", "b/1"]), [("a", 1200), ("b", 400)]),
        (result(data__rounds=2, domains=CORRUPTIONS * 2), [("round 1", 6000), ("round 2", 6000)]),
    ],
)
def test_a_stream_of_many_parts_is_named_more_coarsely(run, expected):
    assert stretches(run) == expected


@pytest.mark.parametrize("values", [(0.01, 100), (2, 7)])
def test_a_log_axis_is_labelled_with_plain_numbers(values):
    axes = Figure().subplots()
    axes.scatter(values, values)
    canvas.log_y_axis(axes)
    labels = [float(label.get_text()) for label in axes.get_yticklabels(which="both") if label.get_text()]
    assert sum(values[0] <= label <= values[1] for label in labels) >= 2


def test_the_papers_figures_appear_only_under_its_protocol_and_with_their_caveat(figures):
    run = result(model=PAPER_MODEL, batch_size=64, domains=CORRUPTIONS) | {"num_classes": 1000}
    run["data"]["kind"] = "imagenet_c"
    run["domains"] = [domain | {"scored": 50_000} for domain in run["domains"]]
    generated = copy.deepcopy(run)
    generated["data"]["kind"] = "generated"
    files, text = report_files([run], 0)
    assert "62.2" in text and "(paper)" not in report_files([generated], 0)[1]
    assert all(b"58.5" in files[name] and b"third party" in files[name] for name in ("accuracy.md", "accuracy.tex"))


def test_names_stay_text_in_every_format(figures):
    files, _ = report_files([result(method__name=r"=1|<script>$\x_%")], 0)
    assert b"<script>" not in files["index.html"] and b"\n'=1|" in files["accuracy.csv"]
    assert rb"=1\|\<script\>" in files["accuracy.md"] and rb"\$\textbackslash{}x\_\%" in files["accuracy.tex"]


def test_names_and_scores_are_never_read_as_numbers(figures):
    files, _ = report_files([result(method__name="007", domains=["1e3", "2026.10"])], 0)
    for kind in ("md", "tex"):
        assert re.findall(r"\d[\d.e]+", files[f"accuracy.{kind}"].decode()) == ["10", "007", "50.0"]
        assert re.findall(r"\d[\d.e]+", files[f"corruptions.{kind}"].decode())[:2] == ["1e3", "2026.10"]


@pytest.mark.filterwarnings("error")
def test_no_name_can_break_a_plot_a_file_or_the_terminal():
    odd = "caf\udce9\x1b[2J\ud800 雨"  # Latin-1, an escape code, half a UTF-16 pair, and a glyph that the font lacks
    fields = {"domains": [odd, "x" * 200, "a\nb"], "model": odd, "method__name": odd, f"method__{odd}": odd}
    runs = [result(mode=mode, **fields) | health(odd) | {"notes": [odd]} for mode in ("plain", "clip")]
    runs[0]["data"]["description"] = odd
    files, text = report_files(runs, 0)
    assert {"stream.png", "clipping.png"} <= set(files) and rb"caf\udce9\x1b[2J" in files["corruptions.csv"]
    assert b"\x1b" not in text.encode() and "雨" in files["index.html"].decode()


def test_a_folder_that_is_no_workdir_is_refused(tmp_path):
    with pytest.raises(UserError, match="not the workdir"):
        report.main([str(tmp_path)])


@pytest.mark.parametrize(
    ("grid", "more", "expected"),
    [
        (
            {"mode": ["batch_clip", "clip"], "clip_norm": [0.1, 1]},
            {"diagnostics": DIAGNOSTICS},
            {"clip_norm", "gradients"},
        ),
        ({"mode": ["plain"], "max_loss": [None, 1, 2]}, {}, {"max_loss"}),
        (
            {"mode": ["plain", "clip"], "learning_rate": [0.1, 1], "data__rounds": [2]},
            {},
            {"learning_rate", "stability", "clipping"},
        ),
        ({"mode": ["plain", "dp"]}, {"timing": {"trials_in_wave": 1, "ms_per_step": 2.0}}, {"time", "epsilon"}),
    ],
)
def test_the_plots_follow_what_a_sweep_varies(figures, grid, more, expected):
    runs = [result(**dict(zip(grid, point, strict=True))) | more for point in itertools.product(*grid.values())]
    assert {name[:-4] for name in report_files(runs, 0)[0] if name.endswith(".png")} == expected | {"stream"}
