name: lrf-table4
description: >-
  LRF, Table 4. UAVDT test at 512. No configuration was released, so every row has LRF's schedule,
  augmentation and labels, and all but RetinaNet have COCO's anchors. Set data.path to the
  UAVDT directory.
base: lrf512
set:
  data.train: train
  data.eval: test
  data.expect: {classes: 1, images: 24143, protocol: uavdt}
  augment: {type: lrf, fall_back: true}
  train.batch: 32
  train.epochs: 160
  train.lr: 2e-3
  train.warmup: 6
  train.schedule: {type: step, at: [90, 120]}
  eval.black_out: true  # as in training; false leaves test frames as they are
  eval.per_class: null  # a frame may hold more than 50 vehicles
factors:
  detector:
    SSD: {base: ssd512-coco}
    RetinaNet: {base: retinanet-resnet101}
    LRF: {base: lrf512}
  modules:
    as in the recipe: {}
    off: {model.neck.fusion.scratch: null, model.neck.fusion.links: null, model.neck.pyramid: null}
design:
  rows:
    SSD: {detector: SSD}
    RetinaNet: {detector: RetinaNet}
    LRF with everything off: {detector: LRF, modules: off}
    LRF: {detector: LRF}
seeds: [0, 1, 2]
table:
  metrics: [AP, fps]
  reference: {LRF: LRF with everything off}
  published:
    file: lrf_table4_uavdt.csv
    source: LRF, Table 4
    protocol: uavdt
    train_images: 24143
    test_images: 16592
    labels: [method, backbone, input_width, input_height]
    rows:
      SSD: {method: SSD}
      RetinaNet: {method: RetinaNet}
      LRF: {method: LRF}
