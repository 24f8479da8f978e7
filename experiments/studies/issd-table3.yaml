name: issd-table3
description: >-
  ISSD, Table III. VOC2012 test, trained on 07++12; only the VOC server can score it. The paper's
  "12k" iterations are read as 120k, at 512. Set data.path to the VOCdevkit directory.
base: issd512
set:
  data.train: 07++12
  data.eval: 2012/test
  data.expect: {classes: 20, images: 21503, protocol: voc12}
  train.steps: 120000
  train.schedule: {type: step, at: [80000, 100000, 110000]}
design:
  rows:
    ISSD: {}
seeds: [0, 1, 2]
table:
  metrics: [mAP]
  per_class: true
  published:
    file: issd_table3_voc2012.csv
    source: ISSD, Table III
    protocol: voc12
    train_images: 21503
    test_images: 10991
    labels: [method]
    rows:
      ISSD: {method: ISSD}
