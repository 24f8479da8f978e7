name: lrf-errors
description: >-
  LRF's error analysis, on COCO minival. The paper gives no input size; its figures are closest to
  the 512 models'. Set data.path to the COCO directory.
base: lrf512
set:
  eval.errors: true
factors:
  detector:
    SSD: {base: ssd512-coco}
    LRF: {base: lrf512}
  modules:
    as in the recipe: {}
    off: {model.neck.fusion.scratch: null, model.neck.fusion.links: null, model.neck.pyramid: null}
design:
  rows:
    SSD: {detector: SSD}
    LRF with everything off: {detector: LRF, modules: off}
    LRF: {detector: LRF}
seeds: [0, 1, 2]
table:
  metrics: [C75, C50, Loc, Sim, Oth, BG, FN,
            C75_small, C50_small, Loc_small, Sim_small, Oth_small, BG_small, FN_small]
  transpose: true
  reference: previous
  published:
    file: lrf_text_error_analysis.csv
    source: the text of LRF
    protocol: coco
    train_images: 118287
    test_images: 5000
    labels: [method]
    rows:
      SSD: {method: SSD}
      LRF: {method: LRF}
