"""Flax image classifiers, and their checkpoints in and out. Flax is imported here alone."""
