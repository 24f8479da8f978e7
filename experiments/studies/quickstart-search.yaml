name: quickstart-search
description: A search for a tiny detector's learning rate and schedule, on synthetic shapes.
base: tiny
set:
  data.path: drawn
  data.train: train
  data.eval: test  # only the retrained runs are scored on it
  train.steps: 270
  train.schedule: {type: step, at: [180]}
search:
  space:
    train.lr: [2e-3, 2e-2, 5e-2]
    train.schedule: [{type: step}, {type: cosine}]
    train.schedule.at.0: {low: 120, high: 240, step: 30, when: {train.schedule: step}}
  objective: mAP
  trials: 12
  sampler: {type: tpe, startup: 5}
  pruner: {type: asha, min_steps: 90}
  first: base
  retrain: {seeds: 2}
table: {metrics: [mAP]}
