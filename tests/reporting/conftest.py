import pytest
from matplotlib.figure import Figure


@pytest.fixture
def figures(monkeypatch):
    """Keeps the plots as they are made, and saves the time that painting them would take."""
    made = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: made.append(figure))
    return made
