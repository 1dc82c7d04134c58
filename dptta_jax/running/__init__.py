"""Runs trials: plans them, groups them into waves, steps through the stream, and writes what they found."""
