"""Where labels can be read in two ways, the right one is taken, or the run stops and names the option."""

import json

import pytest

from dptta_jax import UserError, tables
from dptta_jax.data import identity
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.order import arrange
from dptta_jax.data.visits import choose_visits, open_catalog
from tests.data.samples import labels_of, opened, write_images

PETS, PLANES = ["cat", "dog", "hen"], ["jet", "jet fighter", "glider"]
ABC, IN_FOLDERS = "a.png b.png c.png", "cat/a.png dog/b.png hen/c.png"


@pytest.fixture
def stream(tmp_path):
    def stream(files, text=None, classes=PETS, **options):
        if text is not None:
            (tmp_path / "labels.txt").write_text(text)
            options["labels"] = str(tmp_path / "labels.txt")
        return opened(write_images(tmp_path / "images", files), classes, **options)[1]

    return stream


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a jet\nb jet fighter\nc glider\n", [0, 1, 2]),
        ("file label\nb.png Jet  Fighter\na.png jet\nc.png glider\n", [0, 1, 2]),
        ("a.png jet fighter\nb.png jet fighter\nc.png jet fighter\n", [1, 1, 1]),
        ("image name class\na.png jet\nb.png jet fighter\nc.png glider\n", [0, 1, 2]),
        ("jet a.png\njet fighter b.png\nglider c.png\n", [0, 1, 2]),
        ("p1 a.png jet north\np2 b.png glider north\nSITE 3 c.png glider south\n", [0, 2, 2]),
        ("a.png jet north\nb.png jet fighter north east\nc.png glider south\n", [0, 1, 2]),
        ("a.png jet 1 1 5 5\nb.png jet fighter 1 1 5 5\nc.png glider 0 0 1 1\n", [0, 1, 2]),
    ],
)
def test_spaces_within_the_cells_of_a_list_that_spaces_separate(stream, text, labels):
    assert labels_of(stream(ABC, text, PLANES)) == labels


def test_spaces_within_a_file_name_or_a_sorted_name(stream):
    files = ["a.png", "my a.png", "my b.png"]
    assert labels_of(stream(files, "my a.png 1\nmy b.png 2\na.png 0\n")) == [0, 1, 2]
    assert labels_of(stream(files, "a.png x\nmy a.png x y\nmy b.png z\n", 3, class_names="sorted")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "text", "message"),
    [
        (ABC, "a cat\nb cat food\n", "no class 'cat food'"),
        (ABC, "file site label\na.png north 0\nb.png SITE 2 1\n", "line 3 has more words"),
        (ABC, "a.png cat x\nb.png cat food x\nc.png dog y\n", "line 2 has more words"),
        (ABC, "a.png 0\nold b.png 1\n", "'old b.png' is not an image"),
        (
            "valid/p0/view1.png valid/p1/view1.png",
            "Path,label\nscans-v1.0/valid/p1/view1.png,cat\n",
            "has 'scans-v1.0/valid/p1/view1.png' where the folder has 'valid/p1/view1.png'",
        ),
        (
            "1.png 2.png 3.png",
            "annotation_id,annotator,choice,id,image\n11,1,hen,1,/upload/5f0c-3.png\n12,1,cat,2,/upload/07be-1.png\n",
            "column 'id' or column 'image', which disagree.*data.file_column",
        ),
        ("1.png 2.png", "1,http://host/x2.jpg?s=1,cat\n2,http://host/x1.jpg?s=1,dog\n", "data.file_column"),
        ("1.png 2.png", "id,image,label\n1,scan_2,cat\n2,scan_1,dog\n", "data.file_column"),
        ("1.png 2.png", "id,photo,label\n1,2,cat\n2,1,dog\n", "column 'id' or column 'photo'"),
        ("1.png 2.png", "id,url,choice\n1,http://host/2,cat\n2,http://host/1,dog\n", "data.file_column"),
        (
            "1.png 2.png",
            "".join(f'{{"id": {n}, "data": {{"image": "x-{3 - n}.png"}}, "label": 0}}\n' for n in (1, 2)),
            "'data'",
        ),
        (ABC, "file,label\na.jpg,cat\n", "has 'a.jpg' where the folder has 'a.png'"),
        (ABC, "file,label,class\na,cat,cat\nb,dog,hen\n", "'label' or column 'class', which disagree"),
        (ABC, "file,cat,dog,hen\na,#REF!,0,0\nb,0,1,0\nc,0,0,1\n", "line 2: it marks cat"),
        (ABC, "file,label,target\na,0,1\nb,1,2\n", "data.label_column"),
        (IN_FOLDERS, "file,0,1,2\nc,1,0,0\na,0,1,0\nb,0,0,1\n", "disagree with the folders"),
        ("0/a.png 1/b.png 2/c.png", "a 1\nb 2\nc 0\n", "folder 2 the number 0.*data.label_column=2"),
        (IN_FOLDERS, "hen/c.png 0\ncat/a.png 1\ndog/b.png 2\n", "disagree with the folders.*data.label_column=2"),
        (IN_FOLDERS, "file,label\na,1\nb,2\n", "disagree with the folders.*data.labels=folders"),
        (ABC, "file,label,name\na,1,cat\nb,2,dog\nc,0,hen\n", "disagree with column 'name'.*data.label_column"),
        ("cat/dog/a.png dog/dog/b.png", None, "cat/dog names two classes"),
    ],
)
def test_two_readings_stop_the_run(stream, files, text, message):
    with pytest.raises(UserError, match=message):
        stream(files, text)


def test_numbers_may_not_contradict_class_folders_that_are_domains(stream):
    with pytest.raises(UserError, match="disagree with the folders"):
        stream(IN_FOLDERS, "a 1\nb 2\nc 0\n", domains="all")


def test_other_columns_and_numbered_folders_that_contradict_nothing(stream):
    assert labels_of(stream("0.png 1.png 2.png", "id,grade\n0,1\n1,2\n2,0\n")) == [1, 2, 0]
    assert labels_of(stream("0.png 1.png 2.png", "id,fold,label,class_id\n0,1,dog,7\n1,1,hen,8\n2,0,cat,9\n")) == [
        1,
        2,
        0,
    ]


def test_numbered_folders_with_mixed_labels_are_no_classes(stream):
    assert labels_of(stream("0/a.png 0/b.png 1/c.png 2/d.png", "a 1\nb 2\nc 0\nd 0\n")) == [1, 2, 0, 0]


def test_one_hot_numbers_however_they_are_written(stream):
    assert labels_of(stream(ABC, "file,cat,dog,hen\na,1.0e+00,0,0\nb,0.0,１,0\nc,,False,TRUE\n")) == [0, 1, 2]


def test_a_first_class_too_many_is_no_heading():
    with pytest.raises(UserError, match="4 names"):
        ClassIndex(3, None).with_names("0:cat,1:dog,2:hen,3:fox")


def test_one_json_object_from_files_to_labels(stream):
    assert labels_of(stream(ABC, json.dumps({"c.png": "hen", "a.png": "cat", "b.png": "dog"}))) == [0, 1, 2]


def test_class_names_that_are_numbered_from_1(stream):
    options = {"classes": 3, "class_names": "1:cat,2:dog,3:hen"}
    assert (
        labels_of(stream(ABC, "a,1\nb,3\n", **options)) == labels_of(stream(ABC, "a,0\nb,2\n", **options)) == [0, 2, -1]
    )
    with pytest.raises(UserError, match="from 1, and the model from 0"):
        stream(ABC, "a,1\nb,2\n", **options)


def test_readings_that_agree_or_that_an_option_settles(stream):
    assert labels_of(stream(IN_FOLDERS, "a 1\nb 2\nc 0\n", label_column="2")) == [1, 2, 0]
    assert labels_of(stream(IN_FOLDERS, "a dog\nb dog\nc hen\n")) == [1, 1, 2]
    assert labels_of(stream("cat/d.png cat/e.png", "a 0\nd 0\ne 1\nb 1\nc 2\n")) == [0, 0, 1, 1, 2]
    assert labels_of(stream("7.png", "id,image,label\n7,/upload/5f0c-7.png,hen\n"))[0] == 2


@pytest.mark.parametrize("name", ["no_label", "unlabeled", "Unlabelled", "_unlabeled", "unlabeled_images", "unknown"])
def test_a_folder_of_unlabelled_images(stream, name):
    for classes, names in ((PETS, None), (2, "sorted")):
        found = stream(f"cat/a.png dog/b.png {name}/c.png", None, classes, class_names=names)
        assert {f[-5]: n for f, n in zip(found.visits[0].domain.files, labels_of(found), strict=True)} == {
            "a": 0, "b": 1, "c": -1,
        }  # fmt: skip


@pytest.mark.parametrize(("names", "timm"), [("leaf_Blight leaf_Rust leaf_healthy", [0, 2, 1]), ("1 10 2", [0, 2, 1])])
def test_sorted_names_where_timm_and_torchvision_differ(stream, names, timm):
    files = [f"{name}/a.png" for name in names.split()]
    with pytest.raises(UserError, match="sorted:torchvision or sorted:timm"):
        stream(files, None, 3, class_names="sorted")
    assert labels_of(stream(files, None, 3, class_names="sorted:timm")) == timm
    assert labels_of(stream(files, None, 3, class_names="sorted:torchvision")) == [0, 1, 2]
    known = ClassIndex(3, None, sorting="torchvision")
    assert known.with_sorted_names(names.split(), "", "sorted").names == tuple(names.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *[("names.txt", f"0{gap}cat\n1{gap}dog\n2{gap}hen\n") for gap in (":", ": ", " ", ",", "\t", " - ", "_", ".")],
        ("names.txt", "1. cat\n2. dog\n3. hen\n"),
        ("names.txt", "{0: 'cat, tabby',\n 1: 'dog',\n 2: 'hen'}\n"),
        ("names.txt", str(PETS)),
        ("names.txt", "[0] cat\n[1] dog\n[2] hen\n"),
        ("names.csv", "id;name\n1;cat\n2;dog\n3;hen\n;\n"),
        ("names.csv", "Our classes\nid,name\n0.0,cat\n1.0,dog\n2.0,hen\n"),
        ("config.json", json.dumps({"model_type": "vit", "id2label": dict(enumerate(PETS))})),
        ("names.txt", "cat 0\ndog 1\nhen 2\n"),
        ("names.txt", "cat,dog,hen\n"),
        ("names.txt", "n00000001 cat, tabby\nn00000002 dog\nn00000003 hen\n"),
        ("names.yaml", "names:\n  2: 'hen'\n  0: 'cat'\n  1: 'dog'\n"),
        ("names.csv", "name,id\nhen,2\ncat,0\ndog,1\n"),
        *[("names.json", json.dumps(x)) for x in (PETS, {"hen": 2, "cat": 0, "dog": 1}, dict(enumerate(PETS)))],
    ],
)
def test_files_of_class_names(stream, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert labels_of(stream(IN_FOLDERS, None, 3, class_names=str(tmp_path / name))) == [0, 1, 2]


def test_numbers_that_may_be_part_of_the_names(stream):
    for names in (["1 star", "2 stars"], ["grade 1", "grade 0"], ["0", "1"]):
        assert ClassIndex(2, None).with_names(",".join(names)).names == tuple(names)
    with pytest.raises(UserError, match="no class 'cat'.*2 hen"):
        stream(IN_FOLDERS, None, 3, class_names="2 hen,0 cat,1 dog")


def test_a_data_sets_classes_are_not_taken_in_an_order_that_their_names_contradict():
    assert ClassIndex(3, PETS).for_data_set(["cat", "dog", "chicken"])[0] == [0, 1, 2]
    assert ClassIndex(3, ["2", "0", "1"]).for_data_set(["0", "1", "2"])[0] == [1, 2, 0]
    with pytest.raises(UserError, match="data.class_names"):
        ClassIndex(3, PETS).for_data_set(["chicken", "cat", "dog"])


def test_tables_past_the_limits_are_refused_by_name(stream, monkeypatch):
    rows = "".join(json.dumps({"file": "a.png", "label": 0, f"key{n}": 1}) + "\n" for n in range(20_000))
    for text, message in ((rows, "different keys"), ("a.png,cat" + ",1" * 20_000, "20,002 columns")):
        with pytest.raises(UserError, match=f"labels.txt: .*{message}"):
            stream(ABC, text)
    monkeypatch.setattr(tables, "_MAX_BYTES", 5)
    with pytest.raises(UserError, match="labels.txt is over the limit"):
        stream(ABC, "a.png,cat")


def test_reading_a_catalog_does_not_change_it(tmp_path):
    write_images(tmp_path, "day/x/a.png day/y/b.png day/.hidden.png night/p/a.png night/q/b.png")
    catalog = open_catalog(str(tmp_path), ClassIndex(2, None), split_into_domains=True, class_names="sorted")
    day, night, again = (arrange(choose_visits(catalog, name, 5), 4) for name in ("day", "night", "day"))
    assert (day.labelling.classes.names, night.labelling.classes.names) == (("x", "y"), ("p", "q"))
    assert len(day.notes) == 1 and again.notes == day.notes and not night.notes and not catalog.notes


@pytest.mark.parametrize(
    ("files", "text", "options"),
    [
        ("p1/a.png p1/b.png p2/c.png", None, {}),
        ("p1/study1/a.png p1/study2/b.png p2/study1/c.png", None, {}),
        ("cat/p1/a.png dog/p1/b.png dog/p2/c.png", None, {}),
        ("0/p1/a.png 1/p1/b.png 2/p2/c.png", None, {"labels": "none"}),
        ("day/p1/a.png night/p1/b.png night/p2/c.png", None, {"domains": "day,night,day"}),
        (ABC, "file,grade,patient\na,0,p1\nb,1,P1\nc,2,p2\n", {"ids": "patient"}),
        (ABC, "file,patient\na,p1\nb,p1\nc,p2\n", {"ids": "Patient"}),
        (ABC, "p1,a.png,0\np1,b.png,1\np2,c.png,1\n", {"ids": "1"}),
    ],
)
def test_ids_say_whose_each_image_is(stream, files, text, options):
    found = stream(files, text, **{"ids": "folder", **options})
    assert identity.most_images_of_one_id(found) == (2, "p1")
    identity.check_appearances(found, 2)
    with pytest.raises(UserError, match="'p1' has 2 images.*Set max_appearances=2"):
        identity.check_appearances(found, 1)
    assert identity.most_images_of_one_id(arrange(found.visits[:1], 4, limit=1))[0] == 1


def test_a_number_is_one_id_however_it_is_written(stream):
    assert identity.most_images_of_one_id(stream(ABC, "file,who\na,007\nb,7.0\nc,7\n", ids="who")) == (3, "007")


@pytest.mark.parametrize(
    ("text", "ids", "message"),
    [
        (None, "folder", "no owner's folder for a.png"),
        (None, "patient", "data.labels names no file"),
        ("file,label\na,0\n", "patient", "no column 'patient'. Set data.ids"),
        ("file,label,patient\na,0,p1\nb,0,NA\n", "patient", "no id for b.png, c.png"),
        ("file,label,patient\na,0,p1\na,0,p2\n", "patient", "line 3: 'a' already has the id 'p1'"),
    ],
)
def test_every_image_needs_one_id(stream, text, ids, message):
    with pytest.raises(UserError, match=message):
        stream(ABC, text, ids=ids)
