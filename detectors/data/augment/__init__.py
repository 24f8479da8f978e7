"""Training augmentation. The geometric steps are composed first, then applied as one resize."""

from detectors.data.augment.pipeline import Flip, LrfAugment, SsdAugment

PARTS = {"ssd": SsdAugment, "lrf": LrfAugment, "flip": Flip}
