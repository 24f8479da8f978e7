# RT-DETR-R50 from its COCO weights, with its authors' optimizer. Needs the transformers extra.
model:
  size: 640
  detector: {type: transformers, name: PekingU/rtdetr_r50vd, backbone_lr: 0.1}
augment: {type: ssd}
train:
  epochs: 72
  batch: 16
  lr: 1e-4
  optimizer: {type: adamw, weight_decay: 1e-4}
  schedule: {type: constant}
  warmup: 2000
  warmup_in: steps
  clip_norm: 0.1
  ema: 0.9999
eval: {score_threshold: 0, per_image: 300, clip: false}
