"""Which runs are compared, and which are averaged."""

import pytest

from dptta_jax import default_config
from dptta_jax.reporting.collect import comparisons
from tests.reporting.runs import health, result


def variants(*runs):
    [comparison] = comparisons(runs)
    return [arm.variant for arm in comparison.arms]


@pytest.mark.parametrize(
    "other",
    [
        result(setting="episodic"),
        result(batch_size=1),
        result(data__preprocess="native"),
        result(data__white_level=4095),
        result(data__not_invented_yet=1),
        result(domains=["fog"]),
        result() | {"weights_sha256": "other"},
        result() | {"data_sha256": "other"},
    ],
)
def test_different_protocols_are_never_put_together(other):
    assert [len(comparison.runs) for comparison in comparisons([result(), result(seed=1), other])] == [2, 1]


@pytest.mark.parametrize(("kind", "sections"), [("folder", 1), ("tfds:imagenet_r", 1), ("imagenet_c", 2)])
def test_severity_sets_runs_apart_only_where_the_data_has_one(kind, sections):
    runs = [result(data__severity=severity) for severity in (1, 5)]
    for run in runs:
        run["data"]["kind"] = kind
    assert len(comparisons(runs)) == sections


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"learning_rate": 7}, ["learning_rate=0.05", "learning_rate=7"]),
        ({"method__rho": 1}, ["rho=0.05", "rho=1"]),
        ({"not_invented_yet": ["a"]}, ["not_invented_yet=None", "not_invented_yet=['a']"]),
        ({"seed": 1, "microbatch": 2, "model": "/moved", "data__source": "/moved"}, [""]),
    ],
)
def test_only_runs_that_compute_the_same_are_averaged(fields, expected):
    assert variants(result(), result(**fields)) == expected


def test_a_released_run_is_averaged_with_one_that_has_todays_fields():
    new, defaults = result(seed=1) | health() | {"notes": [], "weights_tag": None}, default_config().to_dict()
    groups = {name: defaults[name] | new["config"][name] for name in ("data", "method")}
    new["config"] = defaults | new["config"] | groups | {"not_invented_yet": None}
    new["data"]["has_severities"] = False
    assert variants(result(), new) == [""]


@pytest.mark.parametrize(
    ("clip_norms", "expected"),
    [((1, 2), ["clip_norm=1", "clip_norm=2"]), ((1, 1), ["learning_rate=3", "learning_rate=7"])],
)
def test_a_tuned_step_size_is_named_only_where_nothing_else_sets_runs_apart(clip_norms, expected):
    pairs = zip((3, 7), clip_norms, strict=True)
    assert variants(*(result(tuning_rates="3,7", learning_rate=rate, clip_norm=c) for rate, c in pairs)) == expected


def test_a_filtered_run_never_passes_for_its_mode():
    [comparison] = comparisons([result(), result(mode="plain", max_loss=1.0)])
    assert [arm.variant for arm in comparison.arms if arm.mode == "plain"] == ["max_loss=1.0"]
    assert {arm.mode for arm in comparison.best_variants()} == {"dp"}
