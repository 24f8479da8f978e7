# DETR-R50 from its COCO weights, with its authors' optimizer. Needs the transformers extra.
model:
  size: 800
  # No auxiliary losses: in transformers they change the decoder, which invalidates these weights.
  detector: {type: transformers, name: facebook/detr-resnet-50, backbone_lr: 0.1}
augment: {type: ssd}
train:
  epochs: 300
  batch: 16
  lr: 1e-4
  optimizer: {type: adamw, weight_decay: 1e-4, decay_all: true}
  schedule: {type: step, at_fraction: [0.6667]}
  clip_norm: 0.1
eval: {score_threshold: 0, per_image: 100, clip: false}
