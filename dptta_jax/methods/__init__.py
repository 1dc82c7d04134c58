"""The adaptation methods: per-image losses and their filters. None of them knows of modes, models or devices."""
