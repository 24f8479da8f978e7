name: released-lrf512
description: >-
  Scores LRF-Net's released LRF512 on COCO minival, with no training. Set data.path to the
  COCO directory, and init to the file unless it is in the working directory.
base: lrf512
set:
  init: LRF_vgg_COCO_512.pth
  model.backbone.weights: null
  train.steps: 0
  train.precision: fp32
  data.train: val2017  # unused, so that train2017 is not required
design:
  rows:
    LRF512, authors' weights: {}
table:
  metrics: [coco]
