name: own-detector
description: The detector plugin in centres.py against SSD, on synthetic shapes.
base: tiny
set:
  data.path: drawn
  data.train: train
  data.eval: test
  train.optimizer: {type: adamw}
  train.lr: 4e-3
factors:
  detector:
    ssd: {}
    centres: {model.detector: {type: "centres:Centres"}}
seeds: [0, 1]
table: {metrics: [mAP, parameters, macs]}
