import csv
import hashlib

import pytest

from dptta_jax import UserError, noise_multiplier_for
from dptta_jax.classifier import Classifier
from dptta_jax.config.resolve import Setup, resolve
from dptta_jax.config.schema import Config
from dptta_jax.models.hub import PAPER_MODEL
from dptta_jax.models.loading import load_model
from tests.helpers import ROOT

with (ROOT / "dptta_jax/config/paper_presets.csv").open() as file:
    PAPER = list(csv.DictReader(file))
COLUMNS = ("setting", "method", "mode", "epsilon", "learning_rate", "clip_norm", "rho", "fisher_alpha")
STAND_IN = Classifier.of(load_model("demo"))


def recipe(**fields):
    return resolve(Config().updated({"model": PAPER_MODEL, "public_data": "photos"} | fields), Setup(STAND_IN))


def test_the_papers_70_settings_are_the_presets_for_its_model():
    # The table as it was published: its cells sorted, and numbers in one spelling.
    cells = sorted(
        repr([cell if cell[:1].isalpha() else float(cell or "nan") for cell in map(row.get, COLUMNS)]) for row in PAPER
    )
    assert len(PAPER) == 70 and hashlib.sha256("".join(cells).encode()).hexdigest()[:16] == "49aec997c8521be9"
    for row in PAPER:
        found = recipe(
            **{"method.name": row["method"]}, setting=row["setting"], mode=row["mode"], epsilon=row["epsilon"] or 3
        )
        assert found.choice.origin == "from the paper's presets"
        for column in ("learning_rate", "clip_norm", "rho", "fisher_alpha"):
            value = (found.config.flat() | found.config.method.model_dump())[column]
            assert value == (float(row[column]) if row[column] else None)


def test_correlated_presets_are_derived_by_the_stated_rule():
    gained, capped = recipe(noise="correlated", epsilon=1), recipe(noise="correlated", epsilon=10)
    assert "derived" in gained.choice.origin and gained.hyper.learning_rate == pytest.approx(
        0.005 * 76.45 / 2.89, rel=0.01
    )
    assert capped.hyper[:2] == (0.5, 0.1)  # as without noise


def test_more_noise_than_any_preset_had_lowers_the_step():
    found = recipe(epsilon=0.1)
    assert "No preset fits exactly" in found.choice.origin
    assert found.hyper.learning_rate == pytest.approx(0.005 * 8.449 / noise_multiplier_for(0.1), rel=0.01)


def test_given_values_win_and_bring_back_the_methods_own_defaults():
    found = recipe(**{"method.name": "sar"}, mode="plain", learning_rate=0.1)
    assert (found.choice.origin, found.config.method.rho) == ("as given", 0.05)
    assert "another model" in recipe(model="google/vit-base-patch16-224", learning_rate=0.1).choice.origin


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("continual,tent,dp,10,0,05,1", "more cells"),
        ("continual,tent,dp,,1,1", "no epsilon"),
        ("continual,sar,dp,1,1,1", "nothing for tent"),
        ("continual,tentt,dp,1,1,1", "line 2: there is no method 'tentt'. Did you mean tent"),
    ],
)
def test_a_bad_presets_file_is_refused(tmp_path, row, message):
    (tmp_path / "p.csv").write_text(f"setting,method,mode,epsilon,learning_rate,clip_norm\n{row}\n")
    with pytest.raises(UserError, match=message):
        recipe(presets=tmp_path / "p.csv")
