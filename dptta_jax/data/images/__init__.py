"""From a stored picture to the pixels that a model takes."""
