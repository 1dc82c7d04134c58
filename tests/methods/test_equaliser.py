import jax
import numpy as np
import pytest
from scipy.fft import dctn, idctn
from scipy.ndimage import gaussian_filter

from dptta_jax import Adapter, UserError
from dptta_jax.calibration.synthetic import dead_leaves
from dptta_jax.methods.equaliser import equaliser, log_powers, suits
from dptta_jax.methods.inputs import Anatomy, Example, Public
from tests.helpers import TOY_NAMES, TOY_PARAMS, random_images, toy_predict

PHOTOS = np.float32(dead_leaves(64, 64, 32))
PART = equaliser(correlated=False)


def started(window):
    def batch_means(function):
        images = PHOTOS[:16, ..., : window[0]]
        yield jax.jit(jax.vmap(lambda image: function(None, image)))(images).mean(0), len(images)

    anatomy = Anatomy({"stem": np.zeros((1, *window))}, "stem")
    return PART.init(Public(batch_means, {}, anatomy, None))


@jax.jit
def after(spectrum, images, noise=0.0):
    """Steps on the same batch."""

    def step(spectrum, key):
        offsets = jax.vmap(lambda image: PART.measure(Example(image, *[None] * 4, spectrum, None)))(images)
        return PART.update(spectrum, offsets.mean(0) + noise * jax.random.normal(key, offsets.shape[1:]), noise), None

    return jax.lax.scan(step, spectrum, jax.random.split(jax.random.key(0), 8))[0]


def test_it_undoes_a_shift_and_leaves_clean_images_and_pure_noise_alone():
    start, clean = started((3, 16, 16)), PHOTOS[16:]
    assert np.abs(after(start, clean).gains).max() < 0.1
    assert np.abs(after(start, clean, 20.0).gains).max() == 0

    faint = after(start, 100 + PHOTOS[:16] / 4).gains
    assert faint[0, 0, 0] == 0 and faint[0, :8, :8].mean() == pytest.approx(np.log(4), rel=0.25)
    blurred = after(start, gaussian_filter(clean, (0, 2, 2, 0))).gains[0]
    assert blurred[0, 1] < 0.2 and blurred[8, 8] > 1.2
    noisy = after(start, clean + 50 * np.random.default_rng(0).standard_normal(clean.shape, np.float32)).gains[0]
    assert abs(noisy[0, 1]) < 0.1 and noisy[15, 15] < -0.8


@pytest.mark.parametrize("window", [(3, 16, 16), (3, 7, 7), (3, 4, 4), (3, 3, 3), (1, 7, 7)])
def test_the_folded_kernel_reads_the_filtered_pixels(window):
    rng, channels = np.random.default_rng(0), window[0]
    kernel, tile = rng.standard_normal((5, *window), np.float32), rng.random(window, np.float32)
    mean, std = np.float32([[0.4, 0.5, 0.6], [0.2, 0.3, 0.5]])[:, :channels, None, None]
    gains = np.float32(rng.normal(0, 0.5, window))
    gains[:, 0, 0] = 0
    anatomy = Anatomy({"stem": kernel}, "stem", None, tuple(mean.ravel()), tuple(std.ravel()))
    spectrum = jax.eval_shape(lambda: started(window))._replace(gains=gains)
    folded = jax.jit(lambda gains: PART.fold(spectrum._replace(gains=gains), anatomy)["stem"])

    filtered = idctn(dctn(tile, norm="ortho") * np.exp(gains), norm="ortho")
    expected = np.tensordot(kernel, (filtered - mean) / std, 3)
    np.testing.assert_allclose(np.tensordot(folded(gains), (tile - mean) / std, 3), expected, rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(folded(0 * gains), kernel)


def test_it_suits_a_vits_patches_and_not_a_resnets_or_a_swins_stem():
    sizes = [(16, 384), (14, 224), (7, 28), (7, 128), (4, 224)]
    assert [suits((8, 3, k, k), (side, side, 3)) for k, side in sizes] == [True, True, True, False, False]


def test_synthetic_images_have_about_the_spectrum_of_photos():
    photos = [0.35, -0.8, -1.8, -2.5, -3.5, -4.45, -5.7, -7.0]  # luma's rings, over 200 photos at 112 and 224 pixels
    found = jax.jit(jax.vmap(lambda image: log_powers(image, (3, 16, 16))))(dead_leaves(112, 112, 16)).mean(0)
    np.testing.assert_allclose(found[:8], photos, atol=0.4)


def test_it_is_refused_for_a_predict_that_hides_its_stem():
    steps = {"learning_rate": 0.1, "clip_norm": 1, "public_data": random_images(2)}
    with pytest.raises(UserError, match="first layer"):
        Adapter(predict=toy_predict, params=TOY_PARAMS, adapts=TOY_NAMES, equaliser=True, **steps)
