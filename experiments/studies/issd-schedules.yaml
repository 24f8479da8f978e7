name: issd-schedules
description: >-
  ISSD320's learning rate and schedule, starting from the paper's, on a hold-out of VOC 07+12. The
  best trial and the paper's setting are then trained on all of it. Set data.path to the VOCdevkit
  directory.
base: issd320
search:
  space:  # on grids, so that trials share their steps up to the first difference
    train.lr: [5e-4, 1e-3, 2e-3, 4e-3]
    train.schedule: [{type: step}, {type: cosine}, {type: wsd}]
    train.schedule.at.0: {low: 30000, high: 60000, step: 10000, when: {train.schedule: step}}
    train.schedule.at.1: {choices: [10000, 20000], plus: train.schedule.at.0}
    train.schedule.at.2: {choices: [5000, 10000], plus: train.schedule.at.1}
    train.schedule.decay: {choices: [0.125, 0.25, 0.5], when: {train.schedule: wsd}}
  objective: mAP
  trials: 30
  # No pruner: a schedule with a late drop scores poorly until that drop.
  first: base
  retrain: {seeds: 3, base: true}
table: {metrics: [mAP]}
