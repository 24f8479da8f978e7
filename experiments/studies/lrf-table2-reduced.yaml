name: lrf-table2-reduced
description: >-
  A reduced version of LRF's Table 2, for a single GPU: the same rows for 10 epochs in place
  of 160. Set data.path to the COCO directory.
base: lrf300-plain
set:
  train.epochs: 10
  train.warmup: 0.5
  train.schedule: {type: step, at: [7, 9]}
factors:  # first levels are empty, because standard SSD has no fusion stage to override
  network:
    ssd: {base: ssd300-coco}
    lrf: {}
  lsn:
    off: {}
    ones: {model.neck.fusion.scratch: ones}
    on: {model.neck.fusion.scratch: image}
  bidirectional:
    off: {}
    on:
      model.neck.fusion.links: cascade
      model.neck.pyramid: {type: concat_top_down, links: dense, skip: 2}
design:
  rows:
    SSD: {}
    LRF with everything off: {network: lrf}
    gates fixed at 1: {network: lrf, lsn: ones}
    LSN: {network: lrf, lsn: on}
    LSN + bi-directional: {network: lrf, lsn: on, bidirectional: on}
seeds: [0, 1, 2]
table:
  metrics: [coco]
  layout: checks
  reference: previous
  published:
    file: lrf_table2_components.csv
    source: LRF, Table 2
    protocol: coco
    train_images: 118287
    test_images: 5000
    reduced: 10 epochs in place of 160
    labels: [ssd, lsn, bidirectional]
    rows:
      SSD: {lsn: 0}
      LSN: {lsn: 1, bidirectional: 0}
      LSN + bi-directional: {lsn: 1, bidirectional: 1}
