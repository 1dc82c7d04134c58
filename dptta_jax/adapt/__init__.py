"""The adaptation steps, and how they run on devices. A model is known here only as `predict(params, images)`."""
