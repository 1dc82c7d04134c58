"""The comparison record, from made-up predictions, and how it is put in words."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
import scipy.stats

from dptta_jax import UserError
from dptta_jax.verdict.answers import Answers, predicted_mix
from dptta_jax.verdict.comparison import compare
from dptta_jax.verdict.page import report_page
from dptta_jax.verdict.text import verdict_lines

DETECTOR = ["ok", "defect"]


def answers(predicted, confidence=0.9):
    return Answers(np.asarray(predicted), *np.full((2, len(predicted)), confidence))


def detector(ok, defect, names=DETECTOR, repeats=1):
    """For each class, the counts of images that both models get right, only the source, only the adapted, neither."""
    counts = np.array([ok, defect]).ravel() * repeats
    labels, source, adapted = (np.repeat(x, counts) for x in ([0] * 4 + [1] * 4, [1, 1, 0, 0] * 2, [1, 0, 1, 0] * 2))
    groups = np.arange(len(labels)) // repeats
    source, adapted = (np.where(right, labels, 1 - labels) for right in (source, adapted))
    return compare(labels, answers(source), answers(adapted, 0.8), names, groups)


@pytest.mark.parametrize(
    ("ok", "defect", "verdict", "reason"),
    [
        ((30, 1, 12, 7), (30, 1, 12, 7), "better", None),
        ((30, 12, 1, 7), (30, 12, 1, 7), "worse", None),
        ((40, 2, 3, 5), (40, 2, 3, 5), "unclear", "too few"),
        ((0, 0, 2, 0), (0, 0, 2, 0), "unclear", "too few"),
        ((205, 0, 20, 0), (0, 16, 0, 9), "worse", "Top-1 hides it"),  # it now passes everything, and top-1 rises
        ((200, 5, 5, 15), (10, 0, 8, 7), "better", "balanced accuracy rose"),
        ((170, 0, 55, 0), (0, 20, 0, 5), "unclear", "gains on common classes and loses on rare"),
        ((205, 0, 20, 0), (1, 2, 0, 0), "unclear", "too few"),
        ((50, 0, 50, 0), (0, 0, 0, 0), "unclear", "one class"),
        ((9000, 5, 6, 100), (9000, 5, 5, 100), "unclear", "too small to matter"),
    ],
)
def test_the_verdict_weighs_rare_classes_too(ok, defect, verdict, reason):
    found = json.loads(json.dumps(detector(ok, defect), allow_nan=False))
    assert found["verdict"] == verdict and (reason in found["reason"] if reason else found["reason"] is None)
    assert (found["more_labels"] is not None) == (reason == "too few") and found["images"] == sum(ok + defect)
    assert found["interval"][0] <= found["adapted_top1"] - found["source_top1"] <= found["interval"][1]
    last = verdict_lines({"comparison": found})[-1].splitlines()[-1]
    assert last.endswith("the source model is the one to deploy.") == (verdict == "worse")


@pytest.mark.parametrize(
    ("images", "lost", "won"), [(10, 0.3, 0.3), (50, 0.05, 0.05), (100, 0.02, 0.1), (400, 0.2, 0.1)]
)
def test_the_interval_holds_the_true_gain_19_times_in_20(images, lost, won):
    draws = np.random.default_rng(0).multinomial(images, [1 - lost - won, lost, won, 0], 300)
    low, high = np.transpose([detector(counts, (0, 0, 0, 0))["interval"] for counts in draws])
    assert np.mean((low <= 100 * (won - lost)) & (100 * (won - lost) <= high)) >= 0.93
    error = 100 * np.sqrt((won + lost - (won - lost) ** 2) / images)
    assert np.mean(high - low) < 1.25 * 2 * 1.96 * error


def test_the_labels_that_it_asks_for_settle_it_about_four_times_in_five():
    counts = np.array([40, 2, 5, 3])
    found = detector(counts, counts)
    draws = np.random.default_rng(0).multinomial(50 + found["more_labels"] // 2, counts / 50, (200, 2))
    assert (
        found["verdict"] == "unclear" and 0.7 < np.mean([detector(*one)["verdict"] == "better" for one in draws]) < 0.9
    )


def test_versions_of_one_photo_are_no_more_evidence_than_the_photo():
    once, often = (detector((40, 2, 5, 3), (40, 2, 5, 3), repeats=repeats) for repeats in (1, 15))
    assert often["interval"] == pytest.approx(once["interval"]) and often["images"] == 1500


def test_scores_by_class_and_an_auc_that_ranks_even_sure_predictions():
    labels, rng = np.arange(60) % 3 // 2, np.random.default_rng(0)
    margins = 30 + rng.normal(size=60) + labels
    source, adapted = (Answers.of(np.float32(np.stack([0 * one, one], 1))) for one in (margins, margins - 30.5))
    found = compare(labels, source, adapted, DETECTOR)["by_class"]
    auc = scipy.stats.mannwhitneyu(margins[labels == 1], margins[labels == 0]).statistic / 800
    assert found["source"] == {
        "recall": [0, 100], "balanced_accuracy": 50, "auc": pytest.approx(auc), "confusion": [[0, 40, 0], [0, 20, 0]],
    }  # fmt: skip
    assert found["adapted"]["auc"] == pytest.approx(auc) and found["images"] == [40, 20]


def test_of_many_classes_those_that_are_labelled_are_shown_and_no_answer_is_wrong():
    names, logits = [f"c{number}" for number in range(50)], np.eye(50)[[7, 30, 2, 30, 0]]
    broken = Answers.of(np.where(np.arange(5)[:, None] == 0, np.nan, logits))
    found = compare(np.array([7, 30, 30, 7, -1]), Answers.of(logits), broken, names)
    assert (found["images"], found["source_top1"], found["adapted_top1"]) == (4, 50, 25)
    assert found["by_class"]["names"] == ["c7", "c30"]
    assert found["by_class"]["adapted"]["confusion"] == [[0, 1, 1], [0, 1, 1]]
    assert compare(np.arange(50), *[answers(range(50))] * 2, names)["by_class"] is None
    mix = predicted_mix(logits.argmax(1), broken.predicted, names)
    assert (mix["names"][0], mix["source"], mix["adapted"]) == ("c30", [40, 20, 20, 20], [40, 20, 20, 0])
    with pytest.raises(UserError, match="has a label"):
        compare(np.full(5, -1), broken, broken, names)


@pytest.mark.parametrize(("predictions", "is_held_back"), [("final", False), ("online", True), (None, True)])
def test_a_warning_from_health_has_the_last_word_unless_the_finished_model_is_better(predictions, is_held_back):
    found = predictions and detector((30, 1, 12, 7), (30, 1, 12, 7)) | {"predictions": predictions}
    last = verdict_lines({"comparison": found, "health": {"status": "warning"}})[-1]
    assert last.endswith("keep the source model for now.") == is_held_back


def test_the_report_keeps_a_users_text_as_text_and_fetches_nothing():
    odd = '"><script src=//x>{{7*7}}\x1b\udc80'
    results = {
        "comparison": detector((30, 12, 1, 7), (30, 12, 1, 7), [odd, "b"]),
        "predicted_mix": predicted_mix(np.arange(2), np.zeros(2, int), [odd, "b"]),
        "phases": [{"name": odd, "outcome": "kept", "times_kept": 1, "note": odd}],
        "config": {"model": odd, "check_data": odd},
        "notes": [odd],
    }
    parser, tags, words = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, given: tags.extend([tag, *dict(given)]), words.append
    parser.feed(report_page(results).encode().decode())
    assert not {"script", "src", "href", "link", "img"} & set(tags) and "This page is not private." in words
    assert words.count(r'"><script src=//x>{{7*7}}\x1b\udc80') == 11 and "Verdict: worse" in words
    assert "ccuracy is unknown" in report_page({})
