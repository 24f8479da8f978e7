name: quickstart
description: A pyramid and a deeper head on a tiny detector, from scratch on synthetic shapes.
base: tiny
set:
  data.path: drawn
  data.train: train
  data.eval: test
  train.optimizer: {type: adamw}
  train.lr: 4e-3
  augment: {type: ssd, expand_scale: 1.5, crop_scale: [0.6, 1], interpolations: [linear]}
factors:
  pyramid:
    none: {}
    fpn: {model.neck.pyramid: {type: top_down, width: 48}}
  head:
    plain: {}
    multi_path: {model.head: {type: multi_path, paths: 8, width: 8, outputs: 8}}
design: grid
seeds: [0, 1]
table: {metrics: [mAP]}
