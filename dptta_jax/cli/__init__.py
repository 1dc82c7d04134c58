"""What the commands share: flags, process set-up, and errors without tracebacks."""
