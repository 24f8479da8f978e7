# SSD on ResNet-18 at 224 pixels, for fine-tuning on a CPU.
model:
  size: 224
  backbone: {type: timm, name: resnet18, weights: timm/resnet18.tv_in1k}
  neck:
    context: null
    extras: {type: extras, levels: 4, widths: [256]}
    norm: null
    fusion: null
    pyramid: null
  head: {type: plain}
  anchors: {type: default_boxes}
loss: {type: multibox}
# Milder than the papers' expansion and crops, which do not help in a run this short.
augment: {type: ssd, expand_scale: 1.5, crop_scale: [0.5, 1], interpolations: [linear, area]}
train:
  steps: 600
  batch: 8
  lr: 1e-2
  optimizer: {type: sgd}
  schedule: {type: cosine}
  warmup: 30
  clip_norm: 10  # without it, a new pyramid's first gradients can explode at this learning rate
