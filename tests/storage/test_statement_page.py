"""`PRIVACY.md`, and how ε is shown."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dptta_jax import noise_multiplier_for, total_epsilon
from dptta_jax.privacy.history import history_of, whole_statement
from dptta_jax.privacy.statement import privacy_statement, rounded_up
from dptta_jax.storage.statement_page import statement_page


def stored(*epsilons, method="tent"):
    statements = [e and privacy_statement(noise_multiplier_for(e), 1e-6, "independent") for e in epsilons]
    history = history_of([{"method": method, "privacy": one, "images": 1200, "records": 600} for one in statements])
    hashes = {"weights_sha256": "ab12", "source_sha256": "cd34", "files": ["model.safetensors"]}
    return {"privacy": whole_statement(history), "history": history} | hashes


@given(st.floats(1e-9, 1e9))
def test_a_shown_epsilon_is_never_below_the_true_one(epsilon):
    assert epsilon <= float(rounded_up(epsilon)) <= epsilon * 1.001


def test_the_page_states_the_whole_history_in_plain_words():
    page = statement_page(stored(3, method="a|b`<i>\n#"))
    assert "**ε = 3**" in page and "63 times in 100" in page and "at most 5 in 100" in page and "ab12" in page
    assert "| 1 | `a/b'<i> #` | 600 | 1,200 | 3 |" in page
    assert "**ε = 4.424**" in statement_page(stored(3, 3))
    assert "little protection" in statement_page(stored(30)) and "little protection" not in page
    exposed = statement_page(stored(None, 1))
    assert "has no privacy guarantee" in exposed and "is protected" not in exposed


def test_total_epsilon_takes_loaded_files():
    assert total_epsilon(stored(3)) == pytest.approx(3, rel=1e-5) and total_epsilon([stored(None, 1)]) == math.inf
    assert total_epsilon([stored(3), {"privacy": stored(3)["privacy"]}]) == total_epsilon([stored(3, 3)])
    assert total_epsilon([stored(3) | {"privacy": None}]) == total_epsilon(stored(3))  # a copy of an adapted model
