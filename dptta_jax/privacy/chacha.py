"""ChaCha20's block function (Bernstein, 2008; RFC 8439), in uint32 arithmetic that runs on any backend."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_NO_NONCE = np.zeros(3, np.uint32)
# After each round, row r of the 4 × 4 state turns by r places, left and right in turn: diagonals become columns and
# back. So all 20 rounds are one loop body, which compiles quickly.
_TURNS = np.array(
    [[4 * row + (column + way * row) % 4 for row in range(4) for column in range(4)] for way in (1, -1)] * 10, np.int32
)


def blocks(key: jax.Array, counters: jax.Array, nonce: ArrayLike = _NO_NONCE) -> jax.Array:
    """The key stream of a key of 8 words, as [16 words, counters]."""
    # Under a vmap that is explicitly sharded, JAX cannot concatenate the key with constants.
    fixed = jnp.pad(key, 4) | jnp.concatenate([_CONSTANTS, jnp.pad(nonce, (9, 0))])
    start = jnp.where(np.arange(16)[:, None] == 12, counters, fixed[:, None])
    return start + jax.lax.scan(_round, start, jnp.asarray(_TURNS))[0]


def _round(state: jax.Array, turn: jax.Array) -> tuple[jax.Array, None]:
    a, b, c, d = jnp.split(state, 4)
    for first, second in ((16, 12), (8, 7)):
        a += b
        d = _rotate(d ^ a, first)
        c += d
        b = _rotate(b ^ c, second)
    return jnp.concatenate([a, b, c, d]).at[turn].get(mode="promise_in_bounds", wrap_negative_indices=False), None


def _rotate(words: jax.Array, bits: int) -> jax.Array:
    return (words << bits) | (words >> (32 - bits))
