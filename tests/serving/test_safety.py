"""An `Adapter` under retries, signals, forks, second writers and damaged files."""

import io
import itertools
import linecache
import os
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load

from dptta_jax import Adapter, UserError
from dptta_jax.serving.ledger import Ledger
from tests.helpers import TOY_PARAMS, random_images, toy_predict, write_timm_model
from tests.serving.test_adapter import IMAGES, OWN, STEPS, theta, toy

NAMES = [f"patient-{number}.png" for number in range(len(IMAGES))]


def test_rule_7_a_record_past_its_limit_is_answered_takes_no_slot_and_teaches_nothing(tmp_path):
    adapter, once = (toy(noise_seed=0, max_appearances=2) for _ in range(2))
    order = [0, 0, 0, 1, 0, 1, 1, 2, 3, 4]
    expected = adapter.predict(IMAGES[order])
    np.testing.assert_allclose(adapter(IMAGES[order], ids=[NAMES[n] for n in order]), expected, atol=1e-4)
    assert adapter.pending == 7 and adapter.counts == {"images": 7, "repeats": 3, "steps": 0}
    once(IMAGES[[0, 0, 1, 1, 2, 3, 4]])
    adapter.flush(), once.flush()
    np.testing.assert_allclose(theta(adapter), theta(once), atol=1e-6)

    adapter.reset()
    adapter.save(tmp_path)
    restored = Adapter.restore(tmp_path, **OWN, learning_rate=0.5)
    restored(IMAGES[:3], ids=NAMES[:3])
    assert restored.counts == {"images": 8, "repeats": 5, "steps": 1} and restored.config["learning_rate"] == 0.5
    [ids] = tmp_path.glob("ids-*")
    assert stat.S_IMODE(ids.stat().st_mode) == 0o600 and b"patient" not in ids.read_bytes()
    for bad, message in ((NAMES[:2], "2 ids for 3 images"), ([1, None, 2], "An id must be")):
        with pytest.raises(UserError, match=message):
            restored(IMAGES[:3], ids=bad)
    ids.unlink()
    with pytest.raises(UserError, match="counts of ids"):
        Adapter.restore(tmp_path, **OWN)


def test_the_ledger_is_small_and_knows_one_id_however_it_is_spelt():
    ledger = Ledger()
    for start in range(0, 10_000, 500):
        ledger.set_counts(dict.fromkeys(ledger.hashes(range(start, start + 500), 500), 1))
    ledger.set_counts(dict.fromkeys(ledger.hashes([3], 1), 2))
    assert sum(array.nbytes for array in ledger.arrays().values()) < 13 * 10_000
    again = Ledger(ledger.arrays())
    assert list(map(again.count, again.hashes(["3", np.int64(9999), b"0", 10_000], 4))) == [2, 1, 1, 0]
    assert len(set(ledger.hashes(["\u00e9", "e\u0301"], 2))) == 1 and Ledger().hashes([3], 1) != ledger.hashes([3], 1)


def interrupted_at(line, call):
    """Raises as a signal's handler would, at this line of all that the serving code runs. False if it ends first."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "serving" not in frame.f_code.co_filename:
            return None
        # CPython runs no signal handler between the end of a `with` block and its exit.
        is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
        if event == "line" and not is_with and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("mode", ["dp", "clip"])
def test_an_interrupt_at_any_line_leaves_a_call_whole_or_undone(tmp_path, mode):
    adapter = toy(mode=mode, batch_size=2, noise_multiplier=0)
    adapter(IMAGES[:3])
    expected = theta(adapter)
    for line in itertools.count():
        adapter.reset()
        ids, before = [f"{line}/{number}" for number in range(3)], adapter.counts["images"]
        was_interrupted = interrupted_at(line, lambda: adapter(IMAGES[:3], ids=ids))  # noqa: B023
        assert adapter.counts["images"] - before in (0, 3)
        adapter(IMAGES[:3], ids=ids)
        assert adapter.counts["images"] - before == 3 and adapter.pending == 1
        np.testing.assert_array_equal(theta(adapter), expected)
        if not was_interrupted:
            break
    adapter.save(tmp_path)
    assert line > 80 and (tmp_path / "adapter.safetensors").exists()


def test_a_timeout_while_an_image_is_decoded_is_not_blamed_on_the_image(tiny_model):
    class Slow(io.BytesIO):
        def read(self, size=-1):
            if is_late:
                raise TimeoutError
            return super().read(size)

    is_late, file = False, Slow()
    Image.fromarray(IMAGES[0]).save(file, "BMP")
    images, is_late = [Image.open(file) for _ in range(2)], True
    for adapter, image in zip((Adapter(tiny_model, **STEPS), toy()), images, strict=True):
        with pytest.raises(TimeoutError):
            adapter([image])


def test_rule_6_the_noise_of_an_interrupted_call_is_not_used_again(monkeypatch):
    adapter, unseen = toy(), []
    adapter(IMAGES[:1])
    feeder = adapter._model.session.feeder

    def submit_and_interrupt(at, images):
        unseen.append(type(feeder).submit(feeder, at, images)[0].state.gradient.learner.theta)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(feeder, "submit", submit_and_interrupt)
        adapter(IMAGES[1:8])
    adapter(IMAGES[1:8])
    assert (
        adapter.counts["steps"] == 1
        and (adapter._model.session.calls.current().at.state.gradient.learner.theta != unseen[0]).all()
    )


def test_calls_that_wait_together_share_a_pass_and_in_dp_no_image_is_kept(monkeypatch):
    adapter, sizes = toy(learning_rate=0.0), []
    expected, session = adapter.predict(IMAGES), adapter._model.session
    submit = session.feeder.submit
    monkeypatch.setattr(
        session.feeder, "submit", lambda at, slots: sizes.append(len(slots.images)) or submit(at, slots)
    )
    with ThreadPoolExecutor(5) as pool:
        with session.calls._lock:
            answers = [pool.submit(adapter, IMAGES[n : n + 1]) for n in range(5)]
            while len(session.calls._queue) < 5:
                threading.Event().wait(0.01)
        np.testing.assert_allclose(np.concatenate([answer.result() for answer in answers]), expected[:5], atol=1e-4)
    now = session.calls.current()
    assert (
        sizes == [5]
        and adapter.pending == 5
        and now.at.state.total.shape == (12,)
        and not now.at.waiting
        and not now.answers
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_adapter_raises_at_once_even_if_its_parent_held_the_lock(tmp_path):
    adapter = toy()
    adapter.predict(IMAGES[:1])
    uses = [
        lambda: adapter(IMAGES),
        lambda: adapter.predict(IMAGES),
        lambda: adapter.save(tmp_path),
        adapter.flush,
        toy,
    ]
    with adapter._model._lock:
        if not (child := os.fork()):
            refused = 0
            try:
                for use in (*uses, adapter.reset, lambda: adapter.params):
                    with pytest.raises(UserError, match="fork"):
                        use()
                    refused += 1
            finally:
                os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_threads_that_save_to_one_folder_leave_one_whole_save(tmp_path):
    adapter = toy(batch_size=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: (adapter(IMAGES[:1], ids=[n]), adapter.save(tmp_path)), range(12)))
    [ids] = tmp_path.glob("ids-*")
    assert Adapter.restore(tmp_path, **OWN).counts["images"] == len(load(ids.read_bytes())["hashes"]) == 12


def test_a_save_replaces_only_one_that_it_descends_from(tmp_path):
    first, state, backup = toy(), tmp_path / "state", tmp_path / "backup"
    first.save(backup), first.save(state)
    winner, stale = (Adapter.restore(state, **OWN) for _ in range(2))
    winner.save(state), winner.save(state), winner.save(backup)
    before = (state / "adapter.safetensors").read_bytes()
    for other, message in ((stale, "newer save"), (first, "newer save"), (toy(), "another Adapter")):
        with pytest.raises(UserError, match=message):
            other.save(state)
    assert (state / "adapter.safetensors").read_bytes() == before


def test_images_that_are_dropped_before_their_step_can_be_learnt_from_later(tmp_path):
    adapter = toy(max_appearances=2)
    adapter(IMAGES[:6], ids=NAMES[:6]), adapter(IMAGES[:5], ids=[*NAMES[6:8], NAMES[0], *NAMES[8:10]])
    adapter.save(tmp_path)
    restored = Adapter.restore(tmp_path, **OWN)
    adapter.reset()
    for one in (restored, adapter):
        assert one.counts["images"] == 8
        one(IMAGES[:5], ids=[NAMES[0], NAMES[0], *[NAMES[8]] * 3])
        assert one.counts == {"images": 11, "repeats": 2, "steps": 1}


def files(image):
    for kind in ("PNG", "TIFF"):
        image.save(file := io.BytesIO(), kind)
        yield file.getvalue()


def test_twelve_bit_pixels_are_never_taken_for_nearly_black(tiny_model):
    adapter, deep = Adapter(tiny_model, mode="source"), np.uint16(IMAGES[:2])
    grey = Image.fromarray(deep[0, ..., 0] * 16)
    for image in (deep[0] * 16, grey, *files(grey)):
        with pytest.raises(UserError, match="white_level"):
            adapter.predict([image])
    expected = adapter.predict(IMAGES[:2])
    np.testing.assert_array_equal(adapter.predict(deep * 257), expected)
    told = Adapter(tiny_model, mode="source", white_level=4080)
    np.testing.assert_array_equal(told.predict(deep * 16), expected)


def test_an_adapter_has_the_commands_notes(tmp_path, caplog):
    adapter = Adapter(write_timm_model(tmp_path, classes=1), mode="clip", epsilon=3, **STEPS)
    for words in ("one logit", "epsilon does nothing"):
        assert words in " ".join(adapter.notes) and words in caplog.text


def test_a_methods_own_defaults_bring_no_note(tiny_model):
    assert not [note for note in Adapter(tiny_model, "auto", mode="source").notes if "does nothing" in note]


def test_any_changed_byte_of_a_save_is_refused(tmp_path):
    adapter = toy()
    adapter(IMAGES[:8], ids=NAMES[:8])
    adapter.save(tmp_path)
    for path in tmp_path.glob("*.safetensors"):
        whole = path.read_bytes()
        header = int.from_bytes(whole[:8], "little") + 8
        for place in [
            *range(header, len(whole), 5),
            *(whole.find(text) for text in (b"1.08", b"uint8") if text in whole),
        ]:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
            with pytest.raises(UserError, match="damaged"):
                Adapter.restore(tmp_path, **OWN)
        path.write_bytes(whole)


def test_an_export_to_a_url_goes_there_with_its_statistics_folded_in(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter = Adapter(tiny_model, "neo", **STEPS)
    adapter(IMAGES)
    adapter.save("memory://bucket/saved")
    Adapter.restore("memory://bucket/saved").export("memory://bucket/model")
    assert not any(tmp_path.iterdir())
    fsspec.filesystem("memory").get("/bucket/model", "copy", recursive=True)
    exported, adapted, source = (
        Adapter("copy", mode="source").predict(IMAGES),
        adapter.predict(IMAGES),
        adapter.predict(IMAGES, source=True),
    )
    np.testing.assert_allclose(exported, adapted, atol=1e-5)
    np.testing.assert_allclose(source, Adapter(tiny_model, mode="source").predict(IMAGES), atol=1e-5)
    assert np.abs(adapted - source).max() > 0.01


def test_health_warns_of_a_ruined_adapter_alone():
    images = random_images(160)
    usual = toy_predict(TOY_PARAMS, images).mean(0)
    varied = OWN | {"predict": lambda params, x: toy_predict(params, x) - usual, "adapts": "norm.*", "clip_norm": 1}
    sound, ruined = (Adapter(**varied, learning_rate=rate, batch_size=8, noise_seed=0) for rate in (0.001, 30.0))
    assert sound.health["status"] == "unknown"
    sound(images), ruined(images)
    assert (sound.health["status"], ruined.health["status"]) == ("ok", "warning"), ruined.health
    assert 0 < sound.health["piled_up_noise"] < 0.01 < ruined.health["piled_up_noise"]
