"""What is measured of a model and a method before the stream, on public or synthetic images alone."""
