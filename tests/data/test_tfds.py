"""Real TFDS files under the real names and schemas, prepared from a few images in place of the download."""

import io
import shutil
import struct
import sys
from pathlib import Path
from unittest import mock

import google_crc32c
import numpy as np
import pytest
from PIL import Image

from dptta_jax import UserError
from dptta_jax.data.copies import copy_counts
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.loader import load_batches
from dptta_jax.errors import SourceLost
from tests import helpers
from tests.data.samples import INPUTS, opened

LABELS = [1, 2, 4, 6, 1, 2]  # all among ImageNet-R's


def encoded(image, kind):
    Image.fromarray(image).save(file := io.BytesIO(), kind)
    return io.BytesIO(file.getvalue())


def write_tfrecords(path, examples):
    """In place of TFDS's own writer, which is TensorFlow's."""

    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    records = [(struct.pack("<Q", len(record)), record) for _, record in examples]
    Path(path).write_bytes(b"".join(part + checksum(part) for record in records for part in record))


def prepare(data_dir, name, split, file_format):
    import tensorflow_datasets as tfds

    def examples(features):
        size, kind = (224, "JPEG") if "imagenet" in name else (32, "PNG")
        for number, image in enumerate(helpers.random_images(6, size=size)):
            example = {"image": encoded(image, kind), "label": LABELS[number]}
            names = {key: f"ILSVRC2012_val_{number}.JPEG" for key in ("file_name", "id") if key in features}
            yield number, example | names

    with (
        mock.patch("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True),
        mock.patch.object(tfds.core.file_adapters.TfRecordFileAdapter, "write_examples", staticmethod(write_tfrecords)),
    ):
        family, _, config = name.partition("/")
        builder = tfds.builder_cls(family)(data_dir=data_dir, config=config or None, file_format=file_format)
        with mock.patch.object(
            type(builder), "_split_generators", lambda self, _: {split: examples(self.info.features)}
        ):
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    for name, split, file_format in [
        ("imagenet2012", "validation", "tfrecord"),
        ("imagenet2012_corrupted/fog_5", "validation", "array_record"),
        ("imagenet2012_corrupted/snow_5", "validation", "tfrecord"),
        ("imagenet_r", "test", "array_record"),
        ("cifar10_corrupted/elastic_5", "test", "tfrecord"),
        ("cifar10", "test", "array_record"),
    ]:
        prepare(folder, name, split, file_format)
    model = helpers.write_timm_model(folder / "model", classes=1000)
    return {"model": model, "data.tfds_dir": folder, "batch_size": 8, "data.shuffle": False}


def test_imagenet_corrupted_with_clean_validation_between_in_both_file_formats(tmp_path, fields):
    data = {"data.source": "tfds:imagenet2012_corrupted", "data.clean": "tfds:imagenet2012"}
    results = helpers.run(tmp_path, fields | data | {"data.corruptions": "snow,clean,fog"})
    rows = helpers.rows(tmp_path)
    assert [(row["file"], int(row["label"])) for row in rows] == 3 * [
        (f"ILSVRC2012_val_{n}.JPEG", LABELS[n]) for n in range(6)
    ]
    assert results["data"]["generated"] and "not the official" in results["data"]["description"]
    assert results["privacy"]["mu_per_photo"] == pytest.approx(3**0.5 * results["privacy"]["mu"])
    assert "tensorflow" not in sys.modules


def test_imagenet_r_is_masked_to_its_definition_not_to_the_labels_present(tmp_path, fields):
    results = helpers.run(tmp_path, fields | {"data.source": "tfds:imagenet_r", "mode": "source"})
    predicted = {int(row["prediction"]) for row in helpers.rows(tmp_path)}
    assert results["num_classes"] == 200 and predicted <= set(ClassIndex(1000, None).subset("imagenet_r"))


@pytest.mark.parametrize(("name", "domain"), [("cifar10_corrupted", "elastic_transform"), ("cifar10:test", "cifar10")])
def test_cifar(tmp_path, fields, name, domain):
    fields = fields | {"data.source": f"tfds:{name}"}
    with pytest.raises(UserError, match="10 classes"):
        helpers.plan(fields)
    fields["model"] = helpers.write_timm_model(tmp_path / "model", classes=10)
    assert helpers.run(tmp_path / "run", fields | {"mode": "source"})["domains"][0]["name"] == domain
    found, originals = helpers.plan(fields).stream.visits[0].domain, helpers.random_images(6, size=32)
    for index in range(6):
        [number] = np.flatnonzero((originals == np.asarray(found.open(index))).all((1, 2, 3)))
        assert found.labels[index] == LABELS[number]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.source": "tfds:food101"}, "not prepared.*another environment:\n.*\ntfds build food101"),
        ({"data.source": "tfds:imagenet2012_corrupted", "data.severity": 3}, "snow_3 is not prepared"),
        ({"data.source": "tfds:imagenet2012:train"}, "no split train"),
        ({"data.source": "tfds:"}, "Write tfds:NAME"),
        (
            {
                "data.source": "tfds:imagenet2012_corrupted",
                "method.name": "eata",
                "learning_rate": 0.1,
                "method.fisher_data": "tfds:imagenet2012",
            },
            "stream's own photos",
        ),
    ],
)
def test_mistakes_are_named(fields, changes, message):
    with pytest.raises(UserError, match=message):
        helpers.plan(fields | changes)


def test_floats_and_names_with_signs(tmp_path):
    import tensorflow_datasets as tfds

    grey = helpers.random_images(1)[0, ..., :1]
    feature = tfds.features.Image(shape=(16, 16, 1), dtype=np.float32)

    class Ranges(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION, BUILDER_CONFIGS = tfds.core.Version("1.0.0"), (tfds.core.BuilderConfig(name="rgb+ir-1"),)

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"image": feature}))

        def _split_generators(self, _):
            return {"test-b": self._generate_examples()}

        def _generate_examples(self):  # TFDS's own encoder needs TensorFlow
            yield from enumerate([{"image": grey / np.float32(255)}] * 2)

    with (
        mock.patch("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True),
        mock.patch.object(type(feature), "encode_example", lambda _, x: encoded(x.view(np.uint8), "PNG").getvalue()),
    ):
        builder = Ranges(data_dir=tmp_path, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    stream = opened("tfds:ranges/rgb+ir-1:test-b", tfds_dir=str(tmp_path))[1]
    np.testing.assert_array_equal(next(load_batches(stream, INPUTS))[0][0], grey.repeat(3, 2))
    assert copy_counts(stream).tolist() == [[2, 2, 1, 1]]


@pytest.mark.parametrize("name", ["imagenet2012", "imagenet_r"])
def test_records_that_fail_mid_run_are_a_lost_source_in_both_file_formats(tmp_path, fields, name):
    shutil.copytree(fields["data.tfds_dir"] / name, tmp_path / name)
    stream = opened(f"tfds:{name}", 1000, tfds_dir=str(tmp_path))[1]
    [shard] = tmp_path.glob("*/*/*-of-*")
    shard.write_bytes(b"")
    with pytest.raises(SourceLost, match=name):
        list(load_batches(stream, INPUTS))
