import numpy as np
import pytest

from dptta_jax.health.assessment import assess
from dptta_jax.health.sampling import NO_SAMPLE, Sample, sampled


def stream(classes, source_accuracy, length=64):
    """Labels, and a source model over 1,000 classes that is surer when it is right."""
    rng = np.random.default_rng(0)
    labels, right = rng.integers(classes, size=length), rng.random(length) < source_accuracy
    return labels, np.where(right, labels, rng.integers(1000, size=length)), 0.3 * right + 0.6 * rng.random(length)


@pytest.mark.parametrize("classes", [1, 2, 10, 1000])
def test_a_model_that_has_become_right_is_sound_however_few_the_classes(classes):
    labels, by_source, confidence = stream(classes, 0.5)
    assert assess(Sample(labels, by_source, confidence), 0.01)["status"] == "ok"


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_a_collapse_warns(classes):
    labels, by_source, confidence = stream(classes, 0.7)
    found = assess(Sample(0 * labels, by_source, confidence), 0.2)
    assert found["status"] == "warning" and "100% are of one class" in found["reasons"][0]
    assert (found["largest_class_share"], found["effective_classes"], found["piled_up_noise"]) == (1, 1, 0.2)


def test_scrambled_predictions_warn_and_mending_a_collapsed_source_does_not():
    labels, by_source, confidence = stream(10, 0.9)
    assert assess(Sample(np.roll(labels, 1), by_source, confidence), 0)["status"] == "warning"
    assert assess(Sample(labels, 0 * labels, confidence), 0)["status"] == "ok"


@pytest.mark.parametrize(("classes", "source_accuracy"), [(2, 0.45), (10, 0.3), (1000, 0.3)])
def test_mending_a_source_that_is_confidently_wrong_is_sound(classes, source_accuracy):
    labels, by_source, _ = stream(classes, source_accuracy, 256)
    assert assess(Sample(labels, by_source, np.arange(256.0)), 0.01)["status"] == "ok"


@pytest.mark.parametrize(("kept", "status"), [(1, "warning"), (2, "ok")])
def test_a_small_sample_needs_more_evidence_that_the_surest_predictions_are_lost(kept, status):
    by_source = np.arange(32)
    predicted = np.where(by_source < kept, by_source, by_source + 100)
    assert assess(Sample(predicted, by_source, -np.arange(32.0)), 0.01)["status"] == status


@pytest.mark.parametrize(("noise", "status"), [(0.01, "ok"), (70, "warning")])
@pytest.mark.parametrize("kept", [range(16), range(8, 48)], ids=["the surest alone", "all but half of the surest"])
def test_great_noise_warns_if_the_surest_predictions_or_the_rest_are_lost(kept, noise, status):
    by_source = np.arange(48)
    predicted = np.where(np.isin(by_source, kept), by_source, by_source + 100)
    assert assess(Sample(predicted, by_source, -np.arange(48.0)), noise)["status"] == status


def poured(source_share, share, classes=7, length=128):
    """The source is surest of the class that it favours, so no sure prediction is overturned."""
    places = np.arange(length)
    by_source = np.where(places < source_share * length, 0, 1 + places % (classes - 1))
    return Sample(np.where(places < share * length, 0, by_source), by_source, -places)


@pytest.mark.parametrize(
    ("source_share", "share", "classes", "expected", "status"),
    [
        (0.5, 0.95, 7, None, "warning"),
        (0.8, 0.95, 7, None, "warning"),
        (0.9, 0.99, 2, None, "warning"),
        (0.93, 0.93, 7, 0.2, "warning"),  # the source's own collapse shows only against the mix
        (0.99, 0.99, 2, 0.9, "warning"),
        (0.5, 0.95, 7, 0.9, "ok"),
        (0.1, 0.95, 7, 1.0, "ok"),
        (0.55, 0.75, 7, None, "ok"),
        (0.93, 0.95, 7, None, "ok"),
        (1.0, 1.0, 7, None, "ok"),
        (0.7, 0.9, 2, None, "ok"),
        (0.9, 0.95, 2, 0.9, "ok"),
    ],
)
def test_one_class_taking_over_warns_and_a_skewed_stream_does_not(source_share, share, classes, expected, status):
    mix = expected and [expected, *[(1 - expected) / (classes - 1)] * (classes - 1)]
    found = assess(poured(source_share, share, classes), 0.01, mix=mix, names=["dog", *"bcdefg"][:classes])
    assert found["status"] == status and found["largest_class"] == "dog"
    assert all("are dog" in reason for reason in found["reasons"])


@pytest.mark.parametrize(("length", "status"), [(0, "unknown"), (31, "unknown"), (32, "ok")])
def test_too_small_a_sample_shows_nothing_but_weights_that_are_not_finite(length, status):
    sample = poured(0.2, 0.2, length=length)
    assert assess(sample, 0)["status"] == status and assess(sample, 0, finite=False)["status"] == "warning"


def test_the_sample_of_arrivals_is_the_same_however_they_are_split_into_calls():
    logits, by_source = np.random.default_rng(0).normal(size=(2, 900, 5))
    whole, parts = sampled(NO_SAMPLE, 0, logits, lambda some: by_source[some]), NO_SAMPLE
    for start in range(0, 900, 7):
        parts = sampled(parts, start, logits[start : start + 7], by_source[start:].__getitem__)
    np.testing.assert_array_equal(whole, parts)
    assert len(whole.predicted) == 48 and whole.by_source[-1] == by_source[897].argmax()
