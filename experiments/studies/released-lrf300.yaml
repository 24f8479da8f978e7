name: released-lrf300
description: >-
  Scores LRF-Net's released LRF300 on COCO minival, with no training. Set data.path to the
  COCO directory, and init to the file unless it is in the working directory.
base: lrf300
set:
  init: LRF_vgg_COCO_300.pth
  model.backbone.weights: null
  train.steps: 0
  train.precision: fp32
  data.train: val2017  # unused, so that train2017 is not required
design:
  rows:
    LRF300, authors' weights: {}
table:
  metrics: [coco]
  published:
    file: lrf_table2_components.csv
    source: LRF, Table 2
    protocol: coco
    train_images: 118287
    test_images: 5000
    labels: [ssd, lsn, bidirectional]
    rows:
      LRF300, authors' weights: {lsn: 1, bidirectional: 1}
