name: released-ssd300
description: >-
  Scores torchvision's released ssd300_vgg16 on COCO minival, with no training. Set data.path to the
  COCO directory, and init to the file unless it is in the working directory.
base: ssd300-torchvision
set:
  init: ssd300_vgg16_coco-b556d3b4.pth
  model.backbone.weights: null
  train.steps: 0
  train.precision: fp32
  data.train: val2017  # unused, so that train2017 is not required
design:
  rows:
    SSD300, authors' weights: {}
table:
  metrics: [coco]
  published:
    file: torchvision_ssd300.csv
    source: torchvision's model card
    protocol: coco
    train_images: 118287
    test_images: 5000
    labels: [method]
    rows:
      SSD300, authors' weights: {method: ssd300_vgg16}
