"""Placing arrays on a mesh of devices, and compiling programs for it."""
