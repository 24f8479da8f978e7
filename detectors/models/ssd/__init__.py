"""The SSD family: anchors, their assignment to objects, losses and post-processing."""
