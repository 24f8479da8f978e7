name: own-runner
description: The runner plugin in prior.py against a trained detector, on synthetic shapes.
base: tiny
set:
  data.path: drawn
  data.train: train
  data.eval: test
  train.optimizer: {type: adamw}
  train.lr: 4e-3
factors:
  method:
    prior: {runner: {type: "prior:LocationPrior", boxes_per_image: 50}}
    trained: {}
seeds: [0, 1, 2]
table: {metrics: [mAP]}
