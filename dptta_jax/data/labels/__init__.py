"""Classes, and labels from folders and tables."""
