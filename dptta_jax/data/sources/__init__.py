"""The kinds of `data.source`, a file each."""
