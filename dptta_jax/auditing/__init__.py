"""An attack on the update path, which measures ε from below."""
