"""The gradient step of each mode. A model is known here only as `predict(params, images)`."""
