"""Dotted names for the leaves of a pytree: `blocks.0.norm1.weight`."""

from collections.abc import Callable
from typing import Any

import jax

PyTree = Any


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def map_named(function: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda path, leaf: function(_name(path), leaf), tree)
