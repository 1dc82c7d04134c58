"""The docs' examples run, and imports point one way."""

import re
import shlex

import pytest

from dptta_jax import main, sweep
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
LAYERS = [
    {"errors", "inputs", "trees", "tables", "privacy"},
    {"methods"},
    {"adapt", "data", "models"},
    {"experiment"},
    {"serving", "auditing", "reporting", "cli"},
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_with_their_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})


def test_commands_that_need_no_outside_file_are_accepted():
    lines = [
        line for page in PAGES for block in blocks(page, "bash") for line in block.replace("\\\n", "").splitlines()
    ]
    found = {match.groups() for line in lines if (match := re.search(r"python -m dptta_jax\.(main|sweep) (.*)", line))}
    runnable = [
        (name, words) for name, words in found if not re.search(r"=(/|tfds:|runs/tune/|google/|\w+\.py:)", words)
    ]
    assert runnable
    for name, words in runnable:
        {"main": main, "sweep": sweep}[name].main(
            [*shlex.split(words, comments=True), "--dry_run", "--config.data.limit=8"]
        )


def test_imports_point_one_way():
    for depth, layer in enumerate(LAYERS):
        below = set().union(*LAYERS[:depth])
        for package in layer:
            for path in (ROOT / "dptta_jax" / package).rglob("*.py"):
                text = path.read_text()
                assert set(re.findall(r"from dptta_jax\.(\w+)", text)) <= below | {package}, path
                assert package == "models" or "import flax" not in text, path
