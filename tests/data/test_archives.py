"""Parquet files as Hugging Face writes them, and NumPy archives."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dptta_jax import UserError
from dptta_jax.data import identity
from dptta_jax.data.copies import copy_counts
from dptta_jax.data.loader import load_batches
from tests.data.samples import INPUTS, encoded, labels_of, opened, write_images

PETS = ["cat", "dog", "hen"]
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)[[0, 1, 2, 0]]
GREY, LABELS = IMAGES[..., 0], np.array([2, 0, 1, 2])
CELLS = [{"bytes": encoded(image, "PNG"), "path": None} for image in IMAGES]


def pixels_of(stream):
    return np.concatenate([images[real] for images, real in load_batches(stream, INPUTS)])


def write_parquet(path, names=None, **columns):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=3)
    return path


@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "{}/000{}.parquet"])
def test_a_hugging_face_folder(tmp_path, name):
    for split, shard, rows in (("test", 0, slice(1)), ("test", 1, slice(1, 4)), ("train", 0, slice(2))):
        write_parquet(tmp_path / name.format(split, shard), PETS[::-1], image=CELLS[rows], label=[0, 2, -1, 0][rows])
    write_images(tmp_path, "banner.png")
    catalog, stream = opened(tmp_path, PETS)
    np.testing.assert_array_equal(pixels_of(stream), IMAGES)
    assert labels_of(stream) == [2, 0, -1, 2] and "only test is read" in catalog.notes[0]
    both = opened(tmp_path, PETS, "all")[1]
    assert len(set(identity.photo_numbers(both).flat) - {-1}) == both.images
    assert copy_counts(stream).tolist() == [[2, 1, 1, 2]]
    assert [(v.name, len(v.domain.files)) for v in opened(tmp_path, PETS, "all")[1].visits] == [
        ("test", 4),
        ("train", 2),
    ]


def test_one_parquet_file_with_names_ids_and_a_missing_image(tmp_path):
    images = [cell["bytes"] for cell in CELLS[:3]] + [None]
    path = write_parquet(tmp_path / "a.parquet", scan=images, kind=["hen", "cat", None, "dog"], patient=[7, 8, 7, 9])
    stream = opened(path, PETS, label_column="kind", ids="patient")[1]
    np.testing.assert_array_equal(pixels_of(stream), IMAGES[:3])
    assert labels_of(stream) == [2, 0, -1, 1] and identity.most_images_of_one_id(stream) == (2, "7")
    assert labels_of(opened(path, PETS)[1]) == [-1] * 4


def test_a_parquet_file_of_labels_does_not_hide_a_folder_of_images(tmp_path):
    write_parquet(tmp_path / "metadata.parquet", image=[CELLS[0]], label=[0])
    write_parquet(tmp_path / "labels.parquet", file_name=["a.png"], label=[0])
    assert opened(write_images(tmp_path, "a.png"))[1].visits[0].domain.files == ["a.png"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"text": ["a"]}, {}, "needs a column of image files' bytes"),
        ({"left": CELLS, "right": CELLS}, {}, "data.file_column could be left, right"),
        ({"image": [CELLS[0], {"bytes": None, "path": "a.png"}]}, {}, "only names its images"),
        ({"image": CELLS, "label": [0, 1, 2, 3]}, {}, "no class '3'"),
        ({"image": CELLS, "label": LABELS, "names": list("abcd")}, {}, "4 classes"),
        ({"image": CELLS, "who": ["a", "b", None, "c"]}, {"ids": "who"}, "no id for a/a/0000002"),
    ],
)
def test_mistakes_in_parquet_are_named(tmp_path, columns, options, message):
    with pytest.raises(UserError, match=message):
        opened(write_parquet(tmp_path / "a.parquet", **columns), PETS, **options)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"train_images": IMAGES[:1], "test_images": IMAGES, "test_labels": np.uint8(LABELS[:, None])}, IMAGES),
        ({"x_train": GREY[:1], "x_test": GREY, "y_test": LABELS}, GREY),
        ({"images": np.ascontiguousarray(np.moveaxis(IMAGES, 3, 1)) / 255, "labels": np.eye(3)[LABELS]}, IMAGES),
        ({"arr_0": np.int64(GREY[..., None]), "arr_1": np.array(PETS)[LABELS]}, GREY),
        ({"X": GREY * np.uint16(257), "y": np.float32(LABELS)}, GREY),
    ],
)
def test_npz_arrays(tmp_path, arrays, expected):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    stream = opened(tmp_path / "a.npz", PETS)[1]
    assert (pixels_of(stream) == expected.reshape(4, 16, 16, -1)).all() and labels_of(stream) == LABELS.tolist()
    assert copy_counts(stream).tolist() == [[2, 1, 1, 2]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weights": GREY}, "has weights.npy. Name its arrays"),
        ({"images": np.zeros((2, 8, 8, 8), np.uint8)}, r"uint8\[2, 8, 8, 8\], not"),
        ({"images": np.array([None, GREY], object)}, "Python objects"),
        ({"images": GREY, "labels": LABELS[:3]}, "4 images and labels of shape"),
        ({"images": GREY, "labels": np.ones((4, 3))}, "several labels.*data.labels=none"),
    ],
)
def test_mistakes_in_npz_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "a.npz", PETS)


@pytest.mark.parametrize("name", ["a.npz", "a.parquet"])
def test_a_file_that_is_cut_short(tmp_path, name):
    np.savez(tmp_path / "a.npz", images=GREY)
    write_parquet(tmp_path / "a.parquet", image=CELLS)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-50])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        opened(tmp_path / name)
