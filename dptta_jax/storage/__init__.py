"""What is stored, and its formats: the workdir, its manifest, checkpoints, results and exported models."""
