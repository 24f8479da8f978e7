# An anchor-free detector on MobileNetV4, for fine-tuning in minutes on a CPU.
model:
  size: [288, 384]
  resize: letterbox
  backbone:
    type: timm
    name: mobilenetv4_conv_small
    weights: timm/mobilenetv4_conv_small.e2400_r224_in1k
    levels: [c3, c4]
  neck:
    context: null
    extras: null
    norm: null
    fusion: null
    pyramid: {type: top_down, width: 32}
  head: {type: convs, depth: 1}
  anchors: {type: anchor_free, side: 3}
  assigner: {type: task_aligned, beta: 3, floor: 0.8}
  class_loss: {type: quality_focal, beta: 0}
  box_loss: {type: giou, weight: 5}
augment:
  type: ssd
  colour_probability: 0.2
  expand_probability: 0  # expansion would make small objects undetectable
  expand_scale: 1.5
  crop_scale: [0.7, 1]
  crop_aspect: 1.2
  interpolations: [linear]
train:
  steps: 550
  batch: 4
  lr: 6e-3
  optimizer: {type: adamw}
  schedule: {type: cosine}
  warmup: 10
  clip_norm: 10
  freeze: [backbone.c3]
  lr_scale: {backbone: 0.4}
eval: {nms_iou: 0.6}
