"""The optax transforms, their noise and its accounting. Imports nothing else of the package."""
