"""Notes on the fields that were given and do nothing."""

from collections.abc import Iterator

from dptta_jax.config.schema import Config
from dptta_jax.methods.registry import METHODS, declared


def unread_fields(given: Config, resolved: Config) -> Iterator[str]:
    """Those that the recipe has put back, since its mode or method does not read them."""
    after, defaults = resolved.flat(), Config().flat()
    unasked = defaults | (declared(resolved.method.name)[1] if resolved.method.name in METHODS else {})
    for name, value in given.flat().items():
        if value != unasked.get(name) and after.get(name) != value and after.get(name) in (None, defaults.get(name)):
            yield f"{name} does nothing for {resolved.method.name} in mode {resolved.mode}."
    if given.check_labels and not given.check_data:
        yield "check_labels does nothing: it is for the images that check_data names."
    if given.tuning_data and resolved.tuning_data and not given.tuning_rates:
        yield "tuning_data does nothing: it is for a sweep's tuning_rates."
