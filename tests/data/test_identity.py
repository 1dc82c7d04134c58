"""Rule 7: a file that links reach again is one image. Content never changes what is paid."""

import dataclasses
import os
import shutil

import numpy as np
import pytest

from dptta_jax import UserError
from dptta_jax.data import copies, identity
from dptta_jax.data.copies import copies_note, copy_counts
from dptta_jax.data.labels.classes import ClassIndex
from dptta_jax.data.order import arrange
from dptta_jax.data.visits import choose_visits, open_catalog, with_clean_domain
from tests.data.samples import opened, write_images

LINKS = pytest.mark.parametrize("link", [os.symlink, os.link])


def most_uses(numbers):
    return np.bincount(numbers[numbers >= 0]).max()


@LINKS
def test_within_a_domain_a_file_is_used_once_under_its_own_name(tmp_path, link):
    write_images(tmp_path, "2026-12/a.png 2026-12/b.png")
    (tmp_path / "0-latest").symlink_to("2026-12")
    (tmp_path / "2026-12/up").symlink_to("..")
    link(tmp_path / "2026-12/a.png", tmp_path / "best.png")
    _, stream = opened(tmp_path)
    assert stream.visits[0].domain.files == ["2026-12/a.png", "2026-12/b.png"]
    assert "0-latest/" in stream.notes[0] and "best.png" in stream.notes[0]


@LINKS
def test_across_domains_it_is_a_repeat_and_one_photo(tmp_path, link):
    write_images(tmp_path, "day/a.png night/b.png dusk/c.png")
    link(tmp_path / "day/a.png", tmp_path / "night/c.png")
    stream = opened(tmp_path, domains="all")[1]
    assert most_uses(identity.image_numbers(stream)) == 2 and most_uses(identity.photo_numbers(stream)) == 3
    assert copies_note(stream) is None
    (tmp_path / "latest").symlink_to("day")
    assert most_uses(identity.image_numbers(opened(tmp_path, domains="all")[1])) == 3


def test_through_the_clean_domain_it_is_a_repeat(tmp_path):
    write_images(tmp_path / "tree", "fog/5/a.png")
    np.save(tmp_path / "labels.npy", np.arange(5))
    np.save(tmp_path / "fog.npy", np.zeros((5, 2, 2, 3), np.uint8))
    for source, clean, names, uses in [
        (tmp_path / "tree", tmp_path / "tree/fog/5", "fog,clean", 2),
        (tmp_path, tmp_path, "fog,clean", 2),
        ("demo", "demo", "gaussian_noise,clean", 2),
        ("demo", "demo:public", "gaussian_noise,contrast,clean", 1),
    ]:
        catalog = with_clean_domain(*(open_catalog(str(name), ClassIndex(10, None)) for name in (source, clean)))
        assert most_uses(identity.image_numbers(arrange(choose_visits(catalog, names, 5), 4))) == uses


@pytest.mark.parametrize("link", [os.symlink, os.link, shutil.copy])
def test_public_data_may_not_hold_a_private_file_under_another_name(tmp_path, link):
    private, public = write_images(tmp_path / "private", "a.png"), write_images(tmp_path / "public", "a.png", seed=1)
    assert identity.shared_photo(opened(public)[1], opened(private)[1]) is None
    link(private / "a.png", public / "b.png")
    assert identity.shared_photo(opened(public)[1], opened(private)[1]) == "b.png"
    by_name = identity.shared_photo(opened(public)[1], opened(private)[1], by_content=False)
    assert by_name == (None if link is shutil.copy else "b.png")


def test_copies_get_a_note_and_are_no_repeats(tmp_path):
    before = opened(write_images(tmp_path, "a.png b.png c.png"))[1]
    assert copies_note(before) is None
    shutil.copyfile(tmp_path / "a.png", tmp_path / "c.png")
    after = opened(tmp_path)[1]
    assert "1 found, such as c.png of a.png" in copies_note(after)
    np.testing.assert_array_equal(identity.image_numbers(after), identity.image_numbers(before))


def test_each_slot_knows_how_many_stored_images_have_its_bytes(tmp_path):
    block = bytes(copies._FIRST_BLOCK)
    files = {"day/a": block + b"1", "day/b": block + b"2", "day/c": b"x", "day/d": b"", "day/e": b""}
    for name, data in {**files, "night/a": block + b"1", "night/b": b"y", "night/c": block + b"1"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.png").write_bytes(data)
    os.link(tmp_path / "day/c.png", tmp_path / "night/d.png")
    stream = opened(tmp_path, domains="day,night,day")[1]
    day = [[3, 1, 1, 1], [1, 1, 1, 1]]
    assert copy_counts(stream).tolist() == [*day, [3, 1, 3, 1], *day] and copy_counts(stream) is copy_counts(stream)
    assert copy_counts(arrange(stream.visits, 2, shuffle=False, limit=2)).tolist() == [[2, 1]] * 3
    night = stream.visits[1]._replace(domain=dataclasses.replace(stream.visits[1].domain, variant="fog/5"))
    assert copy_counts(arrange([stream.visits[0], night], 4, shuffle=False)).tolist() == [
        [1] * 4,
        [1] * 4,
        [2, 1, 2, 1],
    ]


def test_copies_are_found_within_arrays(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(3))
    for name, shades in (("fog", [1, 2, 1]), ("snow", [3, 1, 4])):
        np.save(tmp_path / f"{name}.npy", np.uint8(shades * 5).repeat(12).reshape(15, 2, 2, 3))
    assert copy_counts(opened(tmp_path, 10)[1]).tolist() == [[1, 3, 1, 1], [3, 1, 3, 1]]


def test_links_that_lead_nowhere(tmp_path):
    write_images(tmp_path, "a.png b.png")
    for name, target in (("self", "self"), ("self.png", "self.png"), ("gone.png", "nothing")):
        (tmp_path / name).symlink_to(target)
    _, stream = opened(tmp_path)
    assert stream.visits[0].domain.files == ["a.png", "b.png", "gone.png", "self.png"]
    assert "self (a broken link)" in stream.notes[0] and "gone.png" in stream.notes[1]
    assert most_uses(identity.image_numbers(stream)) == 1 and identity.fingerprint(stream)
    (tmp_path / "a.png").unlink()
    with pytest.raises(UserError, match="Mount what they point to"):
        opened(tmp_path)
