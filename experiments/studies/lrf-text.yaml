name: lrf-text
description: >-
  LRF, the ablations in the text, on COCO minival. LRF with everything off is added as the
  controlled baseline, with and without FPN. Set data.path to the COCO directory.
base: lrf300-plain
factors:  # first levels are empty, because standard SSD has no fusion stage to override
  network:
    ssd: {base: ssd300-coco}
    lrf: {}
  side_branch:
    none: {}
    lsn_first_level: {model.neck.fusion: {scratch: image, depth: 1}}
    lsn_two_levels: {model.neck.fusion: {scratch: image, depth: 2}}
    lsn: {model.neck.fusion.scratch: image}
    conv1: {model.neck.fusion.scratch: stem}
  bottom_up:
    none: {}
    cascade: {model.neck.fusion.links: cascade}
  top_down:
    none: {}
    fpn: {model.neck.pyramid: {type: top_down, skip: 2}}
    dense: {model.neck.pyramid: {type: concat_top_down, links: dense, skip: 2}}
design:
  rows:
    SSD: {}
    LRF with everything off: {network: lrf}
    LSN on the first level: {network: lrf, side_branch: lsn_first_level}
    LSN on two levels: {network: lrf, side_branch: lsn_two_levels}
    LSN: {network: lrf, side_branch: lsn}
    conv1 reuse: {network: lrf, side_branch: conv1}
    LSN + bottom-up: {network: lrf, side_branch: lsn, bottom_up: cascade}
    LRF: {network: lrf, side_branch: lsn, bottom_up: cascade, top_down: dense}
    SSD-FPN: {top_down: fpn}
    FPN only: {network: lrf, top_down: fpn}
    top-down only: {network: lrf, top_down: dense}
seeds: [0, 1, 2]
table:
  metrics: [AP, AP_small]
  reference:
    LSN on the first level: LRF with everything off
    LSN on two levels: LSN on the first level
    LSN: LRF with everything off
    conv1 reuse: LSN
    LSN + bottom-up: LSN
    LRF: LSN + bottom-up
    SSD-FPN: SSD
    FPN only: LRF with everything off
    top-down only: FPN only
  published:
    file: lrf_text_ablations.csv
    source: the text of LRF
    protocol: coco
    train_images: 118287
    test_images: 5000
    labels: [variant]
    rows:
      SSD: {variant: ssd}
      LSN on the first level: {variant: lsn_first_level}
      LSN: {variant: lsn}
      conv1 reuse: {variant: conv1_reuse}
      LSN + bottom-up: {variant: lsn_bottom_up}
      LRF: {variant: full}
      SSD-FPN: {variant: ssd_fpn}
      top-down only: {variant: top_down_only}
