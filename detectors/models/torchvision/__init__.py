"""torchvision's detectors, on top of our backbones and necks."""
