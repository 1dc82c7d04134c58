"""The finished runs in the workdirs beside one, under `runs/`. Those on the same images compose."""

import contextlib
from collections.abc import Sequence

from dptta_jax.errors import UserError
from dptta_jax.storage.results import Results, read_results
from dptta_jax.storage.workdir import Workdir

RUNS = "runs"


def runs_beside(workdir: Workdir, own: Sequence[Results]) -> list[Results]:
    """Those that adapted a model to the same data, or to the same source, which may have grown since."""
    if not workdir.local or workdir.local.parent.name.lstrip(".") != RUNS:
        return []
    marks, found = set().union(*map(_data_marks, own)), []
    for other in sorted(set(workdir.local.parent.iterdir()) - {workdir.local}):
        with contextlib.suppress(PermissionError):  # another user's
            files = [*other.glob("results.json"), *other.glob("trials/*/results.json")]
            for file in files:
                with contextlib.suppress(UserError, KeyError, TypeError, OSError):  # not ours, or another user's
                    results = read_results(Workdir(str(file.parent)), "")
                    if results["config"]["mode"] != "source" and marks & _data_marks(results):
                        found.append(results)
    return found


def _data_marks(results: Results) -> set[str]:
    source = results["config"]["data"]["source"]
    folder = Workdir(source).local
    return {results["data_sha256"], str(folder.resolve()) if folder else source}
