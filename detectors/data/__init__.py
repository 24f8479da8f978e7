"""Dataset readers, the annotation index, and augmentation."""
