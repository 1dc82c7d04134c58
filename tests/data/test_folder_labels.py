"""Classes from folders' names, and the data sets that are defined over some of ImageNet's."""

import pytest

from dptta_jax import UserError
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.labels.imagenet import wordnet_ids
from tests.data.samples import labels_of, opened, write_images

ANIMALS = ["cat", "dog", "fox", "hen", "owl"]


@pytest.fixture
def read(tmp_path):
    def read(folders, classes=ANIMALS, **options):
        root = write_images(tmp_path / "images", [f"{folder}/a.png" for folder in folders.split()])
        _, read.stream = opened(root, classes, **options)
        return labels_of(read.stream)

    return read


@pytest.mark.parametrize(
    ("folders", "classes", "labels"),
    [
        ("cat/1 cat/2 cat/3 dog/1 dog/2 dog/3", ANIMALS, [0, 0, 0, 1, 1, 1]),
        ("test/cat/7 test/dog/8", ANIMALS, [0, 1]),
        ("test/Hot_Dog test/cat", ["cat", "hot dog, frankfurter"], [1, 0]),
        ("n01443537 n15075141/deep", 1000, [1, 999]),
        ("100 2", 1000, [100, 2]),
        ("-1 0 1", ["cat", "dog"], [-1, 0, 1]),
        ("01 3", ["1", "2", "3"], [0, 2]),
        ("1/0 1/1 1/2 2/0", 3, [0, 1, 2, 0]),
        (" ".join(f"{severity}/{name}" for severity in "12" for name in wordnet_ids()[7:9]), 1000, [7, 8, 7, 8]),
        ("Jersey hen jersey/x", ["Jersey, Jersey cow", "jersey", "hen"], [0, 2, 1]),
        ("A A-", ["A-", "A"], [1, 0]),
    ],
)
def test_folders_map_by_name_wordnet_id_or_number_never_by_position(read, folders, classes, labels):
    found = read(folders, classes)
    by_file = dict(zip(sorted(f"{folder}/a.png" for folder in folders.split()), found, strict=True))
    assert [by_file[f"{folder}/a.png"] for folder in folders.split()] == labels


@pytest.mark.parametrize("classes", [ANIMALS, 5, 1000])
def test_months_are_not_scored_unless_the_user_says_that_they_are_classes(read, classes):
    assert read("2024/01 2024/02 2024/03", classes) == [-1] * 3
    assert "data.labels=folders" in read.stream.notes[0] and read.stream.labelling.how == "none"
    assert read("2024/01 2024/02 2024/03", classes, labels="folders") == [1, 2, 3]
    assert read.stream.labelling.how == "folders such as 01, as class numbers from 0"


def test_some_of_the_numbers_are_scored_with_a_note(read):
    assert read("101 102", 1000) == [101, 102] and "taken as class numbers" in read.stream.notes[0]


def test_one_reading_serves_all_domains(read):
    assert read("day/1 day/2 night/0 night/1", ["1", "2", "3"], domains="all") == [1, 2, 0, 1]


def test_folders_that_are_not_classes(read):
    assert read("monday") == [-1] and "monday" in read.stream.notes[0]
    with pytest.raises(UserError, match="no class 'dgo', 'monday'"):
        read("cat dgo")


def test_a_name_that_two_classes_have(read):
    with pytest.raises(UserError, match="Classes 0 and 1 both have this name"):
        read("bat hen", ["bat", "bat", "hen"])


def test_the_user_can_name_a_nameless_models_classes(read, tmp_path):
    folders, names = "fog/5/cat fog/5/dog snow/5/dog", tmp_path / "names.txt"
    assert read(folders, 2) == [-1] * 3 and any("data.class_names" in note for note in read.stream.notes)
    assert read(folders, 2, class_names="sorted") == [1, 0, 1]
    assert read.stream.labelling.classes.names == ("cat", "dog")
    names.write_text("dog\ncat\n")
    assert read(folders, 2, class_names=str(names)) == [0, 1, 0]
    for given, message in (("sorted", "all the model's 3 classes"), (str(names), "has 2 names and the model 3")):
        with pytest.raises(UserError, match=message):
            read(folders, 3, class_names=given)


def test_imagenets_flat_validation_folder_is_labelled(tmp_path):
    write_images(tmp_path, "ILSVRC2012_val_00000001.JPEG ILSVRC2012_val_00000002.JPEG")
    assert labels_of(opened(tmp_path, 1000)[1]) == [65, 970]


@pytest.mark.parametrize(("name", "first"), [("imagenet-r", "n01443537"), ("imagenet-a", "n01498041")])
def test_imagenet_r_and_a_have_200_classes_also_as_a_domain(tmp_path, name, first):
    write_images(tmp_path, "imagenet-r/n01443537/a.png imagenet-a/n01498041/a.png")
    for _, stream in (opened(tmp_path / name, 1000), opened(tmp_path, 1000, domains=name)):
        subset = ClassIndex(1000, None).subset(stream.labelling.mask)
        assert len(subset) == 200 and wordnet_ids()[subset[0]] == first
    for _, stream in (opened(tmp_path, 1000), opened(tmp_path, 1000, domains="all")):
        assert stream.labelling.mask is None and "200 classes" in stream.notes[-1]
    assert opened(tmp_path / name, 200)[1].labelling.mask is None


def test_a_mask_by_hand_never_merges_two_classes():
    assert ClassIndex(5, ANIMALS).subset("owl, 1") == (1, 4)
    assert ClassIndex(3, ["1", "2", "3"]).subset("0,1") == (0, 1)
