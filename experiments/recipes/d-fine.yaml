# D-FINE-S from its COCO weights, with its authors' optimizer. Needs the transformers extra.
base: rt-detr
set:
  model.detector: {type: transformers, name: ustc-community/dfine-small-coco, backbone_lr: 0.5}
  train.epochs: 132
  train.batch: 32
  train.lr: 2e-4
  train.warmup: 500
  train.warmup_in: steps
