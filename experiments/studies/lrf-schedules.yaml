name: lrf-schedules
description: >-
  LRF300's learning rate and schedule, starting from the released ones, on a hold-out of COCO's
  training split. The best trial and the released setting are then trained on all of it. Set
  data.path to the COCO directory.
base: lrf300
set:
  data.holdout: 0.04  # about as many images as minival
search:
  space:  # in epochs, and on grids, so that trials share their steps up to the first difference
    train.lr: [1e-3, 2e-3, 4e-3]
    train.schedule: [{type: step}, {type: cosine}, {type: wsd}]
    train.schedule.at.0: {low: 70, high: 130, step: 20, when: {train.schedule: step}}
    train.schedule.at.1: {choices: [15, 30], plus: train.schedule.at.0}
    train.schedule.decay: {choices: [0.1875, 0.3125], when: {train.schedule: wsd}}
  objective: AP
  trials: 24
  # No pruner: a schedule with a late drop scores poorly until that drop.
  first: base
  retrain: {seeds: 3, base: true}
table: {metrics: [AP, AP50, AP75]}
