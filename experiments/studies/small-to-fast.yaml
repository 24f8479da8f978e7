# detsweep run small-to-fast --set data.path=DIRECTORY
name: small-to-fast
description: From the recipe small to the recipe fast. Each row makes one change to the row above.
base: small
set: {eval.protocol: coco}
factors:
  backbone:
    resnet18: {}
    mobilenet:
      model.backbone:
        type: timm
        name: mobilenetv4_conv_small
        weights: timm/mobilenetv4_conv_small.e2400_r224_in1k
        levels: [c3, c4]
  neck:
    extras: {}
    pyramid:
      model.neck: {extras: null, pyramid: {type: top_down, width: 32}}
      model.head: {type: convs, depth: 1}
  optimizer:
    sgd: {}
    adamw: {train: {optimizer: {type: adamw}, lr: 6e-3, warmup: 10}}
  freeze:
    none: {}
    early: {train: {freeze: [backbone.c3], lr_scale: {backbone: 0.4}}}
  box_loss:
    smooth_l1: {}
    giou: {model.box_loss: {type: giou, weight: 5}}
  assigner:
    overlap: {}
    task_aligned: {model.assigner: {type: task_aligned, beta: 3, floor: 0.8}}
  class_loss:
    hard_negatives: {}
    quality: {model.class_loss: {type: quality_focal, beta: 0}}
  anchors:
    default_boxes: {}
    anchor_free: {model.anchors: {type: anchor_free, side: 3}}
  input:
    square: {}
    letterbox: {model.size: [288, 384], model.resize: letterbox, train: {batch: 4, steps: 550}}
  augment:
    usual: {}
    gentle:
      augment:
        colour_probability: 0.2
        expand_probability: 0
        crop_scale: [0.7, 1]
        crop_aspect: 1.2
        interpolations: [linear]
  nms:
    usual: {}
    looser: {eval.nms_iou: 0.6}
design: cumulative
seeds: [0, 1, 2]
table: {metrics: [AP, AP50]}
