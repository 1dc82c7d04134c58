"""A labels file, as people and their programs write it, is read rightly or refused with the option that settles it."""

import pytest

from dptta_jax import UserError
from tests.data.samples import labels_of, opened, write_images

PETS = ["cat", "hot dog, frankfurter", "Éléphant"]
FILES = ["a/1.jpg", "a/2.jpg", "b/1.jpg", "b/é 3.png"]
CSV = "file,label\na/1.jpg,cat\na/2.jpg,Éléphant\nb/1.jpg,hot dog\nb/é 3.png,cat\n"


@pytest.fixture
def read(tmp_path):
    def read(content, files=FILES, classes=PETS, name="labels.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        root = write_images(tmp_path / "images", files)
        _, read.stream = opened(root, classes, labels=str(tmp_path / name), **options)
        return labels_of(read.stream)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        *[CSV.replace(",", separator) for separator in (";", "\t", "|", " , ")],
        *[CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")],
        *[CSV.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n,,,\n")],
        CSV.upper(),
        CSV.replace("/", "\\"),
        CSV.removeprefix("file,label\n"),
        CSV.replace("file,label", "My labels"),
        CSV.replace("file,label", "Datei,Klasse"),
        CSV.replace("file,label", "0,1"),
        CSV.replace("file,label", ",0"),
        CSV + CSV + "# a/1.jpg,Éléphant\n",
        "sep=;\nMy labels, final;\n\n" + CSV.replace(",", ";"),
        "id,Label,File Name\n1,0,./a/1.jpg\n2,2.0,2\n3,1,b/1\n4,0,é 3.png\n",
        ',scan,animal\n0,a/1,CAT\n1,a/2,éléphant\n2,b/1,"hot dog, frankfurter"\n3,images/b/é 3,cat\n',
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == [0, 2, 1, 0]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["niño", "pájaro"]),
        ("cp1252", ["crème brûlée", "cão"]),
        ("cp1252", ["Käfer", "Größe"]),
        ("cp1251", ["кошка", "собака"]),
        ("shift_jis", ["良品", "不良品"]),
        ("shift_jis", ["ねこ", "イヌ"]),
        ("utf-8", ["żółw", "고양이"]),
        ("utf-8", ["−é", "ñÅçüøß é"]),
    ],
)
def test_encodings(read, encoding, names):
    assert read(f"file,label\na.png,{names[1]}\nb.png,{names[0]}\n".encode(encoding), "a.png b.png", names) == [1, 0]


def test_too_little_text_to_tell_its_encoding_is_refused_with_the_mend(read):
    with pytest.raises(UserError, match="save its file as UTF-8"):
        read("file,label\na.png,犬\nb.png,猫\n".encode("shift_jis"), "a.png b.png", ["猫", "犬"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("boxes_in_label.csv", "ImageId,Answer\na,cat 1 1 5 5\nb,dog 0 2 4 4 dog 1 1 2 2\n"),
        ("camel_case_header.csv", "Filename;Width;ClassId\na.png;8;0\nb.png;8;1\n"),
        ("metadata.jsonl", '{"file_name": "a.png", "label": "cat"}\n{"label": "dog", "file_name": "b.png"}\n'),
        ("numbers.txt", '{"id": "a", "labels": [0]}\n\n{"id": "b", "labels": [1], "box": {"x": 1}}'),
        ("no_header_with_boxes.txt", "a.png\tcat\t1\t1\t5\t5\nb.png\tdog\t0\t2\t4\t4\n"),
        ("one_hot.csv", "image,cat,dog\na,1.0,0.0\nb,0.0,1.0\n"),
        ("dummies.csv", "scan,train,label_dog,label_cat\na.png,True,False,True\nb.png,False,True,False\n"),
        ("numbered.csv", "id,0,1\na,1,0\nb,0,1\n"),
        ("list.json", '[\n {"file": "a.png",\n "label": 0}, {"file": "b.png", "label": 1}]'),
        ("trailing.csv", "scan,grade,\na,0,\nb,1,\n"),
        ("numpy.txt", "a.png 0.000000e+00\nb.png 1.000000e+00\n"),
        ("spaces.txt", "a.png 0\nb.png 1\n"),
    ],
)
def test_shapes_of_table(read, name, content):
    assert read(content, "a.png b.png", ["cat", "dog"], name) == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "c/9.jpg,cat\n", "line 6: 'c/9.jpg' is not an image.*data.allow_absent"),
        ("c/9.jpg,cat\na/1.jpg,cat\n", "line 1: 'c/9.jpg' is not an image"),
        (CSV + "1.jpg,cat\n", "could be a/1.jpg, b/1.jpg"),
        (CSV + "a/1.jpg,hot dog\n", "line 6.*already has another label"),
        (CSV.replace("hot dog", "hat"), "no class 'hat'.*line 4"),
        (CSV.replace("hot dog", "1"), "mix class names.*line 2.*with numbers.*line 4"),
        ("a/1.jpg,-2\n", "no class '-2'"),
        ("a/1.jpg,1\na/2.jpg,3\n", "no class '3'.*data.class_names"),
        ("a/1.jpg,0,1\n", "column 2, column 3.*data.label_column"),
        ("file,site,finding\na/1.jpg,1,lion\n", "data.label_column"),
        ("file,cat,Éléphant\na/1.jpg,1,1\n", "line 2: it marks cat, Éléphant"),
        ("file,cat,Éléphant,hat\na/1.jpg,0,0,1\n", "no class 'hat'"),
        ('{"file": "a/1.jpg", "label": 0}\n[1]', "line 2 is not one JSON object"),
        ("", "two columns"),
        (b"PK\x03\x04", "Save it as CSV"),
        (bytes(range(256)), "Save it as UTF-8"),
    ],
)
def test_an_unclear_file_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_header_is_believed_and_options_settle_what_it_leaves_open(read):
    files, rows = "0.png 1.png 2.png", "1,0\n2,1\n0,2\n"
    assert read("label,id\n" + rows, files, 3) == [1, 2, 0]
    assert read.stream.labelling.how == (
        "labels.csv: files in column 'id', labels in column 'label', as class numbers from 0"
    )
    for header in ("", "grade,scan\n"):
        with pytest.raises(UserError, match="data.file_column"):
            read(header + rows, files, 3)
    assert read("grade,scan\n" + rows, files, 3, file_column="Scan") == [1, 2, 0]
    assert read(rows, files, 3, label_column="1") == [1, 2, 0]
    assert read("file,label,second\n0,0,2\n", files, 3, label_column="second") == [2, -1, -1]
    with pytest.raises(UserError, match="no column 'third'.*file, label"):
        read("file,label\n0,0\n", files, 3, label_column="third")


@pytest.mark.parametrize("header", ["scan,grade\n", ""])
@pytest.mark.parametrize("rows", ["s1,0\ns2,1\ns3,2\n", "s2,1\ns1,0\ns3,2\n"])
def test_a_row_for_an_absent_file_is_refused_or_counted_wherever_it_stands(read, header, rows):
    with pytest.raises(UserError, match="'s1' is not an image"):
        read(header + rows, "s2.png s3.png", 3)
    assert read(header + rows, "s2.png s3.png", 3, allow_absent=True) == [1, 2]
    assert "absent files, 1 in all: s1" in read.stream.notes[0]


def test_the_images_may_come_far_down_a_long_list(read):
    rows = "".join(f"train_{number};lion\n" for number in range(500))
    assert read(f"scan;animal\n{rows}a;cat\n", "a.png", allow_absent=True) == [0]
    with pytest.raises(UserError, match="quote"):
        read('file,label\na,cat\n"b,cat\nc,cat\n', "a.png b.png c.png", allow_absent=True)


def test_a_column_is_all_names_or_all_numbers(read):
    files, names = "a.png b.png c.png", ["1", "2", "3"]
    assert read("a,0\nb,1\nc,2\n", files, names) == [0, 1, 2] and "numbers" in read.stream.labelling.how
    assert read("a,1\nb,02\nc,2.0\n", files, names) == [0, 1, 1] and "names" in read.stream.labelling.how


@pytest.mark.parametrize("blank", ["-1", "-1.0", "−1", "", "NA", "nan", "#N/A"])
def test_ways_to_say_no_label(read, blank):
    for classes in (3, ["0", "1", "2"], ["x", "y", "z"]):
        assert read(f"file,label\na,{blank}\nb,1\n", "a.png b.png", classes) == [-1, 1]
        assert "no label for a.png" in read.stream.notes[0]


def test_a_class_may_be_called_minus_one_or_none(read):
    assert read("file,label\na,1\nb,-1\n", "a.png b.png", ["-1", "1"]) == [1, 0]
    assert read("file,label\na,None\nb,mild\n", "a.png b.png", ["mild", "none"]) == [1, 0]
    assert read("file,label\na,many\nb,0\n", "a.png b.png", ["0", "1", "many"]) == [2, 0]


def test_one_list_labels_every_domain(read):
    files = "fog/5/a.png fog/5/b.png snow/5/a.png snow/5/b.png snow/4/c.png"
    assert read("file,label\na.png,0\nb.png,1\nc.png,2\n", files, 3) == [0, 1, 0, 1]
    assert read("file,label\nsnow/5/a.png,0\nfog/5/a.png,1\n", files, 3) == [0, -1, 1, -1]


def test_a_row_may_name_an_image_through_a_link(read, tmp_path):
    root = write_images(tmp_path / "images", "2026/a.png 2026/b.png")
    (root / "latest").symlink_to("2026")
    (root / "best.png").symlink_to("2026/b.png")
    assert read("latest/a.png,1\nbest.png,2\n", "", 3) == [1, 2]


def test_class_names_serve_a_labels_file(read, tmp_path):
    (tmp_path / "names.txt").write_text("mild\r\nsevere\r\n\r\n", encoding="utf-16")
    for names in ("sorted", str(tmp_path / "names.txt")):
        assert read("file,label\na,severe\nb,mild\nc,-1\n", "a.png b.png c.png", 2, class_names=names) == [1, 0, -1]
