import pytest

from dptta_jax import UserError
from dptta_jax.config.class_mix import class_shares
from dptta_jax.config.schema import Config
from dptta_jax.data.labels.classes import ClassIndex

INDEX, SHARES = ClassIndex(3, ["ok", "scratch, deep", "dent"]), (0.75, 0.25, 0)


@pytest.mark.parametrize(
    "given",
    [
        "ok=75,scratch, deep=25,dent=0",
        " OK = 3; Scratch = 1; dent = 0;",
        "ok=75%, scratch=25 %",
        "1=.25,0=0.75",
        {"ok": 6, "scratch": 2, "dent": 0},
    ],
)
def test_shares_are_read_by_name_synonym_or_number_on_any_scale(given):
    assert class_shares(Config().updated({"class_mix": given}).class_mix, INDEX, None) == pytest.approx(SHARES)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('class,share\r\nok,75\r\n"scratch, deep",25\r\ndent,0\r\n', "utf-8-sig"),
        ("ok;0,75;\nscratch, deep;0,25;\n;;\n", "cp1252"),
        ("ok\t75%\nscratch\t25%\n", "utf-16"),
        ("# last year\nok: 3\nscratch: 1\ndent: 0\n", "utf-8"),
        ("ok = 75\nscratch = 25\n", "utf-8"),
        ("ok 75\nscratch 25\n", "utf-8"),
        ("ok,scratch,dent\n3,1,0\n", "utf-8"),
        ('{"scratch": 0.25, "ok": 0.75}', "utf-8"),
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "mix").write_bytes(text.encode(encoding))
    assert class_shares(str(tmp_path / "mix"), INDEX, None) == pytest.approx(SHARES)


def test_the_words_and_a_class_mask():
    assert class_shares("unknown", INDEX, None) is None
    assert class_shares("Even", INDEX, (0, 2)) == (0.5, 0.5)
    assert class_shares("dent=1,ok=3", INDEX, (0, 2)) == (0.75, 0.25)
    with pytest.raises(UserError, match="not among the classes in play"):
        class_shares("ok=50,scratch=50", INDEX, (0, 2))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("mix.csv", "no file"),
        ("ok=90 dent=10", "no list"),
        ("ok=90", "no share for scratch, deep, dent"),
        ("ok=1,dnet=1", "no class 'dnet'"),
        ("ok=50,OK=50", "two shares"),
        ("ok=110,dent=-10", "0 or more"),
        ("ok=nan,dent=1", "0 or more"),
        ("ok=0,dent=0", "above 0"),
        ("ok=1e999,dent=1", "finite"),
        ("ok=0.9,dent=10%,scratch=0", "alike"),
        ("ok=1,dent=1,scratch=1,000", "thousands"),
    ],
)
def test_a_mistake_is_named(given, cause):
    with pytest.raises(UserError, match=cause):
        class_shares(given, INDEX, None)


@pytest.mark.parametrize("text", ["", "0.7\n0.3\n0\n", "ok,0,75\ndent,0,25\n", "[1, 2, 3]", '{"ok": 1, "ok": 0}', "{"])
def test_an_ambiguous_file_is_refused(tmp_path, text):
    (tmp_path / "mix").write_text(text)
    with pytest.raises(UserError, match="class_mix"):
        class_shares(str(tmp_path / "mix"), INDEX, None)
