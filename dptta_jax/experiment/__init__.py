"""From a config to finished runs: settings, presets, the run loop, checkpoints and results."""
