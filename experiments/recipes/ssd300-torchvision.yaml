# SSD300 as in torchvision's ssd300_vgg16, for that model's released weights.
base: ssd300-coco
set:
  model.anchors.clamp: sizes
  eval.clip: before_nms
