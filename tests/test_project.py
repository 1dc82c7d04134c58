"""The docs' examples and commands run, and imports point one way."""

import ast
import importlib
import re
import shlex
import subprocess
import sys

import pytest

import dptta_jax
from dptta_jax import audit
from dptta_jax.adapt.modes import MODES
from dptta_jax.config.options import Role
from dptta_jax.config.schema import Config
from dptta_jax.data.catalog import CORRUPTIONS, TUNING_CORRUPTIONS
from tests import helpers
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
LAYERS = [
    {"errors", "inputs", "output", "trees"},
    {"screen", "tables", "privacy", "devices"},
    {"methods"},
    {"adapt", "data", "models"},
    {"calibration", "health"},
    {"classifier"},
    {"engine"},
    {"config"},
    {"build", "storage", "verdict"},
    {"running", "serving", "reporting"},
    {"auditing", "nightly"},
    {"cli"},
    {"main", "sweep", "audit", "report", "__init__"},
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_with_their_assertions(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})


def documented_commands():
    """Those of the pages, and those at the top of each config file."""
    texts = [block for page in PAGES for block in blocks(page, "bash")]
    texts += [ast.get_docstring(ast.parse(path.read_text())) for path in ROOT.glob("configs/**/*.py")]
    lines = "\n".join(texts).replace("\\\n", " ")
    found = re.findall(r"python (-m dptta_jax\.(?:main|sweep|audit) .*|launch/.*)", lines)
    return sorted({" ".join(command.split()) for command in found})


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A small version of each file that the commands name."""
    root = tmp_path_factory.mktemp("docs")
    for name in (*CORRUPTIONS, *TUNING_CORRUPTIONS):
        helpers.write_class_folders(root / "imagenet-c" / name / "5", 4)
    (root / "labels.csv").write_text("file,label\n000.png,bee\n")
    photos = helpers.write_class_folders(root / "photos", 4, seed=1)
    return {
        "/data/imagenet-c": root / "imagenet-c",
        "/data/labels.csv": root / "labels.csv",
        "/data/labelled": helpers.write_class_folders(root / "labelled", 4, seed=2),
        "runs/tune/presets.csv": ROOT / "dptta_jax/config/demo_presets.csv",
        "examples/": f"{ROOT}/examples/",
        "ok=90,defect=10": "ant=40,bee=30,cat=20,dog=10",
        " --config.architecture=resnet18": "",  # the tiny model stands in, and names its own classes
        " --config.data.class_names=defect,ok": "",
    } | dict.fromkeys(("/data/scans", "/data/photos", "/data/train-sample"), photos)


@pytest.mark.parametrize("command", documented_commands(), ids=lambda command: command[3:200])
def test_documented_runs_finish_and_the_other_commands_are_accepted(
    command, stand_ins, tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    if command.startswith("launch/"):
        script, *words = shlex.split(command)
        dry_run = [sys.executable, ROOT / script, "--dry_run", *words]
        assert "dptta_jax.sweep" in subprocess.run(dry_run, check=True, capture_output=True, text=True).stdout
        return
    for name, path in stand_ins.items():
        command = command.replace(name, str(path))
    _, module, *words = shlex.split(command, comments=True)
    words += ["--config.data.limit=8", *[f"--config.model={tiny_model}"] * ("data.source" in command)]
    if module == "dptta_jax.audit":  # it has no dry run
        monkeypatch.setattr(audit, "attack", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            audit.main(words)
    else:
        importlib.import_module(module).main([*words, *["--dry_run"] * (module == "dptta_jax.sweep")])
    assert "Model " in capsys.readouterr().out
    if module == "dptta_jax.main" and "--dry_run" not in words:
        [results] = tmp_path.rglob("results.json")
        assert helpers.results(results.parent)["status"] == "finished"


def test_the_manual_lists_the_fields_that_may_differ_on_a_resume_and_every_part_of_the_package():
    [sentence] = re.findall(r"may differ on a resume: (.*?`)\.", (ROOT / "docs/running.md").read_text(), re.DOTALL)
    assert set(re.findall(r"`(\w+)`", sentence)) == set(Config.fields_with(Role.OPERATIONAL))
    parts = re.findall(r"`(\w+)(?:/|\.py)`", (ROOT / "docs/layout.md").read_text())
    assert set().union(*LAYERS) - {"__init__"} <= set(parts)


def test_the_recipe_in_the_manual_is_the_example():
    assert blocks(ROOT / "docs/recipes.md", "python") == [(ROOT / "examples/centring.py").read_text()]


def test_configs_and_examples_import_public_names_alone():
    for path in (*ROOT.glob("configs/**/*.py"), *ROOT.glob("examples/*.py")):
        names = {name.removeprefix("dptta_jax.") for name in imported(path) if name.startswith("dptta_jax.")}
        assert names <= set(dptta_jax.__all__), path


def test_no_code_outside_autos_folder_imports_it_but_the_table_of_methods():
    package = ROOT / "dptta_jax"
    importers = {path for path in package.rglob("*.py") if any(".methods.auto" in name for name in imported(path))}
    assert {path for path in importers if path.parent.name != "auto"} <= {package / "methods/registry.py"}


def test_the_worked_example_is_one_short_file_and_runs_in_every_mode(tmp_path, tiny):
    path = ROOT / "examples/rpl.py"
    assert blocks(ROOT / "docs/adding-a-method.md", "python") == [path.read_text()]
    fields = tiny | {"method.name": f"{path}:rpl", "method.q": 0.5, "export_model": True, "clip_norm": 0.01}
    trials = helpers.run_sweep(tmp_path, fields, {"mode": ",".join(MODES)})
    assert [helpers.results(trial)["status"] for trial in trials] == ["finished"] * len(MODES)
    assert len({helpers.weights(trial).tobytes() for trial in trials}) == len(MODES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def imported(path):
    """Dotted names, wherever in the file they are imported."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    depths = {part: depth for depth, layer in enumerate(LAYERS) for part in layer} | {"__version__": 0}
    for path in (ROOT / "dptta_jax").rglob("*.py"):
        part = path.relative_to(ROOT / "dptta_jax").parts[0].removesuffix(".py")
        for name in imported(path):
            package, inner, *_ = f"{name}.".split(".")
            assert package != "dptta_jax" or inner == part or depths[inner] < depths[part], (path, name)
            assert package != "flax" or part == "models", path
