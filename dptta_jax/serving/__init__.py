"""`Adapter`: adaptation inside a service."""
