"""Every part of the benchmark runs at a tiny size. Our side stands in for the peers, and no time is asserted."""

import contextlib
import functools
import importlib
import json
import re
import sys

import pytest

from tests.helpers import ROOT

ROWS = {
    "networks": ["`vit_base_patch16_224`, 224 pixels, float32"],
    "private": ["tent"],
    "filtered": ["eata, plain, 2 of 4 kept", "eata, clip, 2 of 4 kept"],
    "overhead": ["plain", "dp", "dp, correlated"],
    "kernels": ["all"],
    "serving": ["one image a call: the slowest call against the median", "4 single calls against one call of 4"],
    "files": ["the step alone", "from start to results.json, cold", "that run's median step"],
    "startup": ["cold", "with the compilation cache"],
    "decoding": ["1", "2"],
    "memory": ["batch 4, 8 images"],
    "sweeps": ["one run (median of 1)", "a sweep of 2"],
}
SIDES = {}  # which several parts share


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def in_this_process(script, monkeypatch):
    """Thirty processes would each import JAX and compile again."""
    anew = script("ours").prepare

    def probe(name, *arguments, environment=None):
        return json.loads(json.dumps(getattr(script("probes"), name)(*json.loads(json.dumps(arguments)))))

    def prepare(case):
        key = case._replace(folder="", microbatch=None, with_forward=False)
        return SIDES.get(key) or SIDES.setdefault(key, anew(case))

    def worker(python, name, case):
        return contextlib.nullcontext(functools.partial(script("worker").answer, prepare(case), case))

    def command(name, words, environment=None):
        script(f"dptta_jax.{name}").main(words)

    for function in (probe, worker, command):
        monkeypatch.setattr(script("processes"), function.__name__, function)
    monkeypatch.setattr(script("ours"), "prepare", prepare)


@pytest.mark.parametrize("part", ROWS)
def test_a_part_prints_its_table(script, in_this_process, capsys, part):
    assert list(script("run").PARTS) == list(ROWS)
    script("run").main([part, "--tiny", "--methods=tent" if part == "private" else "--methods=eata"])
    printed = capsys.readouterr().out
    header, _, *rows = (line.split("|")[1:-1] for line in printed.splitlines() if line.startswith("|"))
    assert printed.count("×**") == {"private": 1, "filtered": 2}.get(part, 0)  # against the fastest peer
    assert set(ROWS[part]) <= {row[0].strip() for row in rows}
    assert all(len(row) == len(header) and re.search(r"\d", "".join(row[1:])) for row in rows)


def test_a_side_answers_from_a_process_of_its_own(script, tmp_path):
    (side := tmp_path / "side.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT / 'benchmarks')!r})\nfrom worker import Side, serve\n"
        "serve(lambda case: Side(lambda: case.batch_size, lambda: {'b': [2.0], 'a': [1.0]}, lambda: None, 7.0))"
    )
    case = script("worker").Case(str(tmp_path), "tent", "dp", 3, "float32")
    [found] = script("turns").in_turns([(sys.executable, str(side), case)], repeats=2, warm_ups=1)
    assert (len(found.ms), found.kept, found.compile_seconds, found.update.tolist()) == (2, 3, 7.0, [1.0, 2.0])
