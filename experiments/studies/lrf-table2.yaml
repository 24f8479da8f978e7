name: lrf-table2
description: >-
  LRF, Table 2. The scratch network (LSN) and the bi-directional network, on COCO minival. Two
  controls are added: LRF with both off, which still differs from SSD, and the LSN's fusion
  convolutions with every gate fixed at 1. Set data.path to the COCO directory.
base: lrf300-plain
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
    labels: [ssd, lsn, bidirectional]
    rows:
      SSD: {lsn: 0}
      LSN: {lsn: 1, bidirectional: 0}
      LSN + bi-directional: {lsn: 1, bidirectional: 1}
