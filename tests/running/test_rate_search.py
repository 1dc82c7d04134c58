import pytest

from dptta_jax import UserError
from tests import helpers

DEMO = {"data.limit": 128, "mode": "plain", "tuning_rates": "0.001,0.05,50"}


def test_each_arm_takes_the_rate_that_won_on_the_tuning_images(tmp_path, capsys):
    trials = helpers.run_sweep(tmp_path, DEMO, {"seed": "0,1"}, "--report")
    tried = [helpers.results(trial) for trial in sorted(tmp_path.glob("tuning/trials/*"))]
    assert [run["data"]["kind"] for run in tried] == ["demo:tuning"] * 3  # both seeds share the search
    assert max(tried, key=lambda run: run["mean_top1"])["config"]["learning_rate"] == 0.05
    scored = [helpers.results(trial) for trial in trials]
    assert [(run["data"]["kind"], run["config"]["learning_rate"]) for run in scored] == [("demo:test", 0.05)] * 2
    assert (tmp_path / "report/index.html").exists()

    capsys.readouterr()
    helpers.run_sweep(tmp_path, DEMO, {"seed": "0,1"})
    assert capsys.readouterr().out.count("already finished") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tuning_rates": "0.1,fast"}, "list of numbers above 0"),
        ({"tuning_rates": "0,1"}, "list of numbers above 0"),
        ({"learning_rate": 0.1}, "both set"),
        ({"data.labels": "none"}, "needs labels"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_it_starts(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        helpers.run_sweep(tmp_path, DEMO | change, {})
    assert not any(tmp_path.iterdir())


def test_it_needs_tuning_data_and_a_sweep(tmp_path, tiny):
    fields = tiny | {"learning_rate": None, "tuning_rates": "0.1,1"}
    with pytest.raises(UserError, match="four tuning corruptions"):
        helpers.run_sweep(tmp_path, fields, {})
    with pytest.raises(UserError, match="dptta_jax.sweep"):
        helpers.run(tmp_path, fields)
