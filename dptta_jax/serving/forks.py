"""Refuses to go on in a forked process, which has its parent's noise key and none of JAX's threads."""

import os

from dptta_jax.errors import UserError

_first_process: int | None = None


def check_not_forked() -> None:
    """Call it before any lock is taken: in a child, a lock that its parent held is never released."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise UserError(
            "This process is a fork of one that already had an Adapter: it would replay its parent's noise, or hang "
            "in JAX. Make each Adapter after the fork (in gunicorn, without --preload), or start workers by 'spawn'."
        )
