import http.client
import io
import json
import runpy
import threading

import numpy as np
from PIL import Image

from dptta_jax import Adapter
from tests.helpers import CLASSES, ROOT
from tests.serving.test_adapter import IMAGES, STEPS


def test_the_example_server_answers_learns_from_each_id_once_and_refuses_what_is_no_image(tiny_model):
    adapter, file = Adapter(tiny_model, **STEPS), io.BytesIO()
    Image.fromarray(IMAGES[0]).save(file, "PNG")

    def post(path, body=b"", **headers):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("POST", path, body, headers)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    with runpy.run_path(str(ROOT / "examples/http_server.py"))["server_for"](adapter, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        answers = [post(path, file.getvalue()) for path in ("/?id=a", "/?id=a", "/")]
        refusals = [post("/?id=b", b"text"), post("/", **{"Content-Length": str(10**9)})]
        server.shutdown()
    [expected] = adapter.predict(IMAGES[0])
    for status, answer in answers:
        assert (status, answer["prediction"]) == (200, CLASSES[expected.argmax()])
        np.testing.assert_allclose(answer["logits"], expected, atol=1e-4)
    assert [status for status, _ in refusals] == [400, 413] and "not an image" in refusals[0][1]["error"]
    assert adapter.counts == {"images": 1, "repeats": 1, "steps": 0}
