"""What the commands share: flags, process set-up, what is printed, and errors without tracebacks."""

import sys

if sys.platform == "win32":  # here, since it must come before the imports that would fail
    sys.exit("Error: dptta_jax's commands run on Linux and macOS. On Windows, use WSL.")
