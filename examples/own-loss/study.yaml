# detsweep run examples/own-loss/study.yaml
description: Three box losses in SSD, one of them from eiou.py.
base: tiny
set: {data.path: drawn, data.train: train, data.eval: test}
factors:
  box_loss:
    smooth_l1: {}
    giou: {model.box_loss: giou}
    eiou: {model.box_loss: {type: "eiou:Eiou", weight: 2}}
seeds: [0, 1, 2]
