"""The config: its fields, files and presets, and how what it leaves open is resolved."""
