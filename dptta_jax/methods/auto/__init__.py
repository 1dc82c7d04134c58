from dptta_jax.methods.auto.gradient import FIELDS, auto

__all__ = ["FIELDS", "auto"]
