"""Images from the demo, folders, arrays and TFDS, behind one contract: a `Catalog` of `Domain`s."""
