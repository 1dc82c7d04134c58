"""`Adapter`: adaptation inside a service."""

import sys

from dptta_jax.errors import UserError

if sys.platform == "win32":
    raise UserError("Adapter runs on Linux and macOS. On Windows, use WSL; the optax transforms need neither.")
