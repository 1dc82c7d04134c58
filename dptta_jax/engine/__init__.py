"""Runs a recipe's phases: gathers over images, releases, proposes, checks and keeps. Runs and `Adapter` drive it."""
