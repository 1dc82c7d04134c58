"""The hub's own client, against a stand-in for the hub on this machine."""

import http.server
import threading

import pytest

from dptta_jax import UserError
from dptta_jax.models import hub
from dptta_jax.models.loading import load_layout, load_model
from dptta_jax.storage.exports import earlier_stages
from tests.models.variants import Variant, transformers_vit

MODEL, COMMIT = "nobody/cached", "0" * 40
ABSENT = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers = (
            (403, {}) if self.path.endswith("/config.json") else self.server.answer
        )  # so it is the cache's
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """The cache has a config and weights. `answer(status, headers)` is for the rest; `answer()` is offline."""
    repository = tmp_path / "models--nobody--cached"
    Variant(transformers_vit(num_hidden_layers=1)).write(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits between its tries
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

        def answer(*reply):
            server.answer = reply
            monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", not reply)
            hub._snapshot.cache_clear()

        yield answer
        server.shutdown()


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((), "Offline"),
        ((403, {}), "HTTP 403"),
        ((429, {}), "HTTP 429"),
        ((503, {}), "HTTP 503"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "HTTP 404"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "HTTP 404"),
    ],
)
def test_a_hub_that_does_not_say_proves_no_file_absent(answer, reply, reason):
    answer(*reply)
    with pytest.raises(UserError, match=rf"whether .* has a privacy.json.*{reason}.*snapshots"):
        earlier_stages(MODEL, "")
    with pytest.raises(UserError, match=rf"whether .* has a \w*processor_config.json.*{reason}"):
        load_layout(MODEL)


@pytest.mark.parametrize("reply", [ABSENT, (404, {})], ids=["hub", "mirror"])
def test_a_not_found_proves_a_file_absent_and_still_does_offline(answer, reply):
    for each in (reply, (), (429, {})):
        answer(*each)
        assert earlier_stages(MODEL, "") == ()
        assert "No preprocessor_config.json" in load_model(MODEL).layout.notes[0]
