"""The forward-only phases that `auto` is made of. Each is a `Query` that any recipe may use."""
