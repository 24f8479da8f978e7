name: lrf-table3
description: >-
  LRF, Table 3. Cascade and dense links in each direction, on COCO minival. The paper says "without
  LSN", yet its best row equals the full model, so both interpretations are run. Set data.path to
  the COCO directory.
base: lrf300
factors:
  bottom_up:
    cascade: {}
    dense: {model.neck.fusion.links: dense}
  top_down:
    cascade: {model.neck.pyramid.links: cascade}
    dense: {}
  lsn:
    on: {}
    off: {model.neck.fusion.scratch: null}
design:
  rows:  # bottom-up / top-down
    cascade / cascade: {}
    dense / dense: {bottom_up: dense, top_down: dense}
    dense / cascade: {bottom_up: dense}
    cascade / dense: {top_down: dense}
    cascade / cascade without LSN: {lsn: off}
    dense / dense without LSN: {bottom_up: dense, top_down: dense, lsn: off}
    dense / cascade without LSN: {bottom_up: dense, lsn: off}
    cascade / dense without LSN: {top_down: dense, lsn: off}
seeds: [0, 1, 2]
table:
  metrics: [AP, latency_ms]
  layout: levels
  effects: true
  published:
    file: lrf_table3_connections.csv
    source: LRF, Table 3
    protocol: coco
    train_images: 118287
    test_images: 5000
    labels: [bottom_up, top_down]
    note: The paper says that they are without LSN, yet the best equals its full model.
    rows:
      cascade / cascade: {bottom_up: cascade, top_down: cascade}
      dense / dense: {bottom_up: dense, top_down: dense}
      dense / cascade: {bottom_up: dense, top_down: cascade}
      cascade / dense: {bottom_up: cascade, top_down: dense}
