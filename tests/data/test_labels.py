import pytest

from dptta_jax import UserError
from dptta_jax.data.classes import ClassIndex, wordnet_ids
from dptta_jax.data.labels import labels_from_csv, labels_from_folders

PETS = ClassIndex(3, ["cat", "hot dog, frankfurter", "Éléphant"])
FILES = ["a/1.jpg", "a/2.jpg", "b/1.jpg", "b/é 3.png"]
CSV = "file,label\na/1.jpg,cat\na/2.jpg,Éléphant\nb/1.jpg,hot dog\nb/é 3.png,cat\n"


def from_csv(tmp_path, content, notes=None):
    (tmp_path / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return labels_from_csv(tmp_path / "labels.csv", tmp_path, FILES, PETS, [] if notes is None else notes).tolist()


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        *[CSV.replace(",", separator) for separator in (";", "\t", "|", " , ")],
        *[CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")],
        *[CSV.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n,,,\n")],
        CSV.upper(),
        CSV.replace("/", "\\"),
        CSV.removeprefix("file,label\n"),
        CSV.replace("file,label", "Datei,Klasse"),
        "sep=;\nMy labels, final;\n\n" + CSV.replace(",", ";"),
        'id,Label,File Name\n1,0,./a/1.jpg\n2,2.0,2\n3,"hot dog, frankfurter",b/1\n4,CAT,é 3.png\n',
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, content):
    assert from_csv(tmp_path, content) == [0, 2, 1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "c/9.jpg,cat\n", "line 6: 'c/9.jpg' is not an image"),
        ("c/9.jpg,cat\na/1.jpg,cat\n", "line 1: 'c/9.jpg' is not an image"),
        (CSV + "1.jpg,cat\n", "could be a/1.jpg, b/1.jpg"),
        (CSV + "a/1.jpg,hot dog\n", "already has another label"),
        (CSV.replace("hot dog", "hat"), "no class 'hat'.*line 4"),
        ("a/1.jpg,cat,1\n", "more than two columns"),
        ("", "two columns"),
        (b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_an_unclear_csv_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        from_csv(tmp_path, content)


def test_files_without_a_row_are_reported(tmp_path):
    assert from_csv(tmp_path, "a/1.jpg,cat\n", notes := []) == [0, -1, -1, -1] and "a/2.jpg" in notes[0]


def test_folders_map_by_wordnet_id_number_and_name_never_by_position():
    imagenet = ClassIndex(1000, None)
    files = ["n01443537/a.jpg", "n15075141/deep/a.jpg", "100/a.jpg", "2/a.jpg"]
    assert labels_from_folders(files, imagenet, False, []).tolist() == [1, 999, 100, 2]
    assert labels_from_folders(["test/Hot_Dog/a.jpg", "test/cat/a.jpg"], PETS, False, []).tolist() == [1, 0]
    assert ClassIndex(3, ["1", "2", "3"]).find("01") == 0


def test_folders_that_are_not_classes():
    assert labels_from_folders(["monday/a.jpg"], PETS, False, notes := []).tolist() == [-1] and "monday" in notes[0]
    with pytest.raises(UserError, match="no class 'dgo'"):
        labels_from_folders(["cat/a.jpg", "dgo/a.jpg"], PETS, False, [])


def test_imagenet_r_has_200_classes():
    subset = ClassIndex(1000, None).subset("imagenet_r")
    assert len(subset) == 200 and wordnet_ids()[subset[0]] == "n01443537"


def test_severity_folders_are_not_taken_for_classes():
    files = [f"{severity}/{wordnet_id}/a.jpg" for severity in (1, 2) for wordnet_id in wordnet_ids()[7:10]]
    assert labels_from_folders(files, ClassIndex(1000, None), False, []).tolist() == [7, 8, 9] * 2


def test_imagenets_flat_validation_folder_is_labelled():
    files = ["ILSVRC2012_val_00000001.JPEG", "ILSVRC2012_val_00000002.JPEG"]
    assert labels_from_folders(files, ClassIndex(1000, None), False, []).tolist() == [65, 970]
