"""Each kind of source and stream, from the command line."""

import io
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dptta_jax import Adapter, UserError, noise_multiplier_for
from dptta_jax.data.catalog import CORRUPTIONS, TUNING_CORRUPTIONS
from dptta_jax.data.labels.imagenet import wordnet_ids
from tests import helpers
from tests.data.samples import encoded
from tests.helpers import plan, rows, run

SIGMA = noise_multiplier_for(10)


def names(results):
    return [domain["name"] for domain in results["domains"]]


def test_own_named_domains_with_a_csv_an_unreadable_file_and_a_formula(tmp_path, tiny):
    source = tmp_path / "photos [1]"
    for domain in ("day", "night", "unused"):
        helpers.write_class_folders(source / domain, 4)
    (source / "day/=cmd().png").write_bytes((source / "day/ant/000.png").read_bytes()[:50])
    (tmp_path / "l.csv").write_text("file;label\nnight/ant/000.png;dog\nday/ant/000.png;bee\n")
    data = {
        "data.source": source,
        "data.domains": "night,day",
        "data.labels": tmp_path / "l.csv",
        "data.shuffle": False,
    }
    results, table = run(tmp_path / "run [1]", tiny | data), rows(tmp_path / "run [1]")
    counts = [(d["name"], d["images"], d["scored"], d["unreadable"]) for d in results["domains"]]
    assert counts == [("night", 4, 1, 0), ("day", 5, 1, 1)] and results["unreadable"][0]["file"] == "=cmd().png"
    assert (table[0]["label"], table[4]["file"], table[4]["prediction"]) == ("3", "'=cmd().png", "") and table[4][
        "error"
    ]
    assert table[0]["prediction_name"] == helpers.CLASSES[int(table[0]["prediction"])]


def test_a_flat_unlabelled_folder_has_predictions_and_no_scores(tmp_path, tiny, tree):
    results = run(tmp_path, tiny | {"data.source": tree / "fog/1/cat"})
    assert results["mean_top1"] is None and results["domains"][0]["top1"] is None and len(rows(tmp_path)) == 5
    assert results["privacy"]["epsilon_per_photo"] is None


def test_an_imagenet_r_folder_is_masked(tmp_path, tiny):
    model = helpers.write_timm_model(tmp_path / "model", classes=1000)
    source = helpers.write_class_folders(tmp_path / "imagenet-r", 4, classes=wordnet_ids()[1:3])
    assert run(tmp_path / "run", tiny | {"model": model, "data.source": source, "mode": "source"})["num_classes"] == 200
    with pytest.raises(UserError, match="labels outside"):
        plan(tiny | {"model": model, "data.source": source, "data.classes": "1,5"})


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_arrays(tmp_path, tmp_path_factory, tiny, classes):
    images, labels = helpers.random_images(30, size=32), np.tile([0, 1, 2, 3, 4, classes - 1], 5)
    np.save(tmp_path / "labels.npy", labels)
    for name in ("fog", "snow", "spatter"):
        np.save(tmp_path / f"{name}.npy", images)
    fields = tiny | {"data.source": tmp_path, "model": helpers.write_timm_model(tmp_path / "m", classes=classes)}
    assert names(run(tmp_path_factory.mktemp("run"), fields | {"mode": "source"})) == ["snow", "fog"]
    np.testing.assert_array_equal(plan(fields).stream.visits[0].domain.open(1), images[7])
    with pytest.raises(UserError, match="CIFAR model"):
        plan(fields | {"model": tiny["model"]})


def test_generated_corruptions_are_the_librarys_on_any_thread_and_are_labelled(tmp_path, tiny):
    library = pytest.importorskip("imagecorruptions", exc_type=ImportError)
    [pixels] = helpers.random_images(1, size=224)
    fields = tiny | {"data.source": helpers.write_class_folders(tmp_path / "clean", 1, size=224), "data.generate": True}
    assert [visit.name for visit in plan(fields).stream.visits] == list(CORRUPTIONS)
    results = run(tmp_path / "run", fields | {"data.corruptions": "fog"})
    assert names(results) == ["fog"] and not results["unreadable"]
    assert results["data"]["generated"] and "ImageNet-C" not in results["data"]["description"]

    everything = fields | {"data.corruptions": ",".join(CORRUPTIONS + TUNING_CORRUPTIONS)}
    visits, again = (plan(everything | {"seed": seed}).stream.visits for seed in (0, 1))
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda visit: np.asarray(visit.domain.open(0)), visits))
    assert len({image.tobytes() for image in made}) == 19
    for (name, domain), image in zip(again, made, strict=True):
        if name in ("glass_blur", "impulse_noise"):  # these take a seed, and have generators of their own
            expected = domain.open(0)
        else:
            np.random.seed(zlib.crc32(f"ant/000/{name}/2".encode()))
            expected = Image.open(io.BytesIO(encoded(library.corrupt(pixels, 2, name), "JPEG", quality=85)))
        np.testing.assert_array_equal(image, expected, name)


def test_the_options_for_labels_and_pixels_reach_the_run_and_its_record(tmp_path, tmp_path_factory, tiny, capsys):
    workdir = tmp_path_factory.mktemp("run")
    grey = helpers.random_images(1)[0, ..., 0]
    for name, pixels in (("a.png", grey), ("b.png", grey * np.uint16(16)), ("copy.png", grey)):
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "l.csv").write_text("first,second,scan\nw,x,a\nw,z,b\nw,z,absent\n")
    options = {"labels": tmp_path / "l.csv", "file_column": 3, "label_column": "second", "allow_absent": True}
    options |= {"source": tmp_path, "class_names": "w,x,y,z", "white_level": 255 * 16, "shuffle": False}
    results = run(workdir, tiny | {f"data.{name}": value for name, value in options.items()})
    a, b, _ = rows(workdir)
    assert (a["label"], b["label"]) == ("1", "3") and a["confidence"] == b["confidence"]
    assert a["prediction_name"] == "wxyz"[int(a["prediction"])]
    assert results["labels"] == "l.csv: files in column 'scan', labels in column 'second', as class names"
    assert results["labels"] in capsys.readouterr().out
    assert all(words in " ".join(results["notes"]) for words in ("absent files, 1 in all", "copy.png of a.png"))
    assert results["privacy"]["noise_multiplier"] == pytest.approx(SIGMA, rel=1e-5)
    assert "copy.png" not in (workdir / "model/privacy.json").read_text()

    adapter = Adapter(tiny["model"], mode="source", white_level=255 * 16, class_names=list("wxyz"), classes="x,z")
    np.testing.assert_array_equal(adapter.predict([grey * np.uint16(16)]), adapter.predict([grey]))
    assert adapter.label_names == ["x", "z"]


def test_rule_7_a_domain_that_is_a_link_to_another_is_paid_for(tmp_path, tiny):
    (tmp_path / "latest").symlink_to(helpers.write_class_folders(tmp_path / "2026-12", 8))
    for domains, images, cost in ((None, 8, 1), ("all", 16, 2**0.5)):
        trial = plan(tiny | {"data.source": tmp_path, "data.domains": domains})
        assert trial.stream.images == images
        assert trial.recipe.privacy["noise_multiplier"] == pytest.approx(cost * SIGMA, rel=1e-5)


def test_convnext_and_a_resized_transformers_model_run_end_to_end(tmp_path, tiny):
    convnext = {"model": helpers.REFERENCE / "convnext", "data.source": helpers.REFERENCE / "stream", "data.limit": 8}
    resized = {"model": helpers.write_transformers_model(tmp_path / "vit"), "image_size": 32, "dtype": "bfloat16"}
    for name, fields in (("a", convnext), ("b", resized)):
        assert run(tmp_path / name, tiny | fields, "sar")["status"] == "finished"
        again = plan(tiny | fields | {"model": tmp_path / name / "model", "image_size": None})
        assert again.model.layout.inputs.height == 32


def test_mixed_domains(tmp_path, tiny):
    results, order = run(tmp_path, tiny | {"data.order": "mixed"}), [row["domain"] for row in rows(tmp_path)]
    assert [domain["images"] for domain in results["domains"]] == [20, 20] and len(set(order[:8])) == 2


def test_gradual_severity_pays_for_showing_an_image_twice(tmp_path, tiny):
    results = run(tmp_path, tiny | {"data.order": "gradual", "data.corruptions": "fog"})
    assert names(results) == ["fog/1", "fog/2", "fog/1#2"]
    assert results["privacy"]["noise_multiplier"] == pytest.approx(2**0.5 * SIGMA, rel=1e-5)
    assert 9.999 < results["privacy"]["epsilon"] <= 10


@pytest.mark.parametrize(("order", "most_changes"), [("class_sorted", 3), ("imbalanced", 11)])
def test_orders_by_class(tmp_path, tiny, order, most_changes):
    run(tmp_path, tiny | {"data.order": order, "data.corruptions": "fog", "data.concentration": 0.01})
    table = rows(tmp_path)
    assert len({row["file"] for row in table}) == len(table) == 20
    assert np.count_nonzero(np.diff([int(row["label"]) for row in table])) <= most_changes


def test_batch_size_one_says_that_its_preset_was_for_another(tmp_path, capsys):
    results = run(tmp_path, {"batch_size": 1, "data.limit": 3, "data.corruptions": "fog"})
    assert results["domains"][0]["images"] == 3 and "tuned for batch size 64" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "cost"),
    [
        ({"data.rounds": 4}, 2),
        ({"data.corruptions": "fog,gaussian_noise,fog"}, 2**0.5),
        ({"data.rounds": 4, "noise": "correlated", "setting": "episodic"}, 2),
        ({"data.rounds": 3, "data.order": "mixed"}, 3),
        ({"max_appearances": 3}, 3),
        ({"max_appearances": 3, "noise": "correlated"}, 3),
        ({"max_appearances": 3, "data.rounds": 4}, 6),
    ],
)
def test_rule_7_every_repeat_is_charged(tiny, fields, cost):
    privacy = plan(tiny | fields).recipe.privacy
    assert privacy["noise_multiplier"] == pytest.approx(cost * SIGMA, rel=1e-5) and privacy["epsilon"] <= 10
    assert ("record" in privacy["unit"]) == ("max_appearances" in fields)


def test_rule_7_repeats_cost_more_under_correlated_noise(tiny):
    assert 2 * SIGMA < plan(tiny | {"data.rounds": 4, "noise": "correlated"}).recipe.hyper.noise_multiplier < 4 * SIGMA
    independent, correlated = (plan(tiny | {"noise": n}).recipe.privacy for n in ("independent", "correlated"))
    assert (
        independent["epsilon"]
        == correlated["epsilon"]
        < independent["epsilon_per_photo"]
        < correlated["epsilon_per_photo"]
    )


def test_rule_7_fisher_data_must_be_public(tmp_path, tiny, tree):
    eata = tiny | {"method.name": "eata"}
    with pytest.raises(UserError, match="public_data"):
        plan(eata)
    for own in (tree / "fog/2", shutil.copytree(tree / "fog/2", tmp_path / "copy"), tree / "fog/2/cat"):
        with pytest.raises(UserError, match="stream's own photos"):
            plan(eata | {"method.fisher_data": own})
    with pytest.raises(UserError, match="stream's own photos"):
        plan({"method.name": "eata", "method.fisher_data": "demo"})
    assert plan(eata | {"method.fisher_data": tree / "fog/2", "mode": "plain"}).public.images == 20
    assert plan(eata | {"method.fisher_data": helpers.write_class_folders(tmp_path / "other", 9, 7)}).public.images == 9


def test_the_tuning_corruptions_are_never_in_the_default_stream(tmp_path, tiny):
    for name in ("noise/shot_noise", *TUNING_CORRUPTIONS):
        (tmp_path / name / "2").mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / name / "2/a.png")
    for asked, expected in (("all", ("shot_noise",)), ("tuning", TUNING_CORRUPTIONS)):
        visits = plan(tiny | {"data.source": tmp_path, "data.corruptions": asked}).stream.visits
        assert tuple(visit.name for visit in visits) == expected
