name: own-neck
description: The neck plugin in gate.py, on synthetic shapes.
base: tiny
set:
  data.path: drawn
  data.train: train
  data.eval: test
  train.optimizer: {type: adamw}
  train.lr: 4e-3
factors:
  gate:
    none: {}
    c3: {model.neck.context: {type: "gate:ChannelGate"}}
    c4: {model.neck.context: {type: "gate:ChannelGate", level: c4}}
seeds: [0, 1]
table: {metrics: [mAP]}
