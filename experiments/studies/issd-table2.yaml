name: issd-table2
description: >-
  ISSD, Table II. The ablation on ResNet-50 at 320, VOC2007 test, and a single-path head with as
  many weights as the multi-path one. Set data.path to the VOCdevkit directory.
base: issd320-resnet50
factors:
  pyramid:
    none:
      model.backbone: {levels: [c3, c4, c5], output_stride: 32}
      model.neck.pyramid: null
    fpn:
      model.backbone: {levels: [c3, c4, c5], output_stride: 32}
    taller: {}
  head:
    plain: {model.head: {type: plain}}
    single_path: {model.head: {type: single_path}}
    single_path_matched: {model.head: {type: single_path, width: 216, outputs: 512}}
    multi_path: {}
  context:
    off: {model.neck.context: null}
    on: {}
design:
  rows:  # the paper's eight columns, in order, then the control
    baseline: {}
    FPN: {pyramid: fpn}
    multi-path: {head: multi_path}
    FPN + single-path: {pyramid: fpn, head: single_path}
    FPN + multi-path: {pyramid: fpn, head: multi_path}
    FPN + multi-path + context: {pyramid: fpn, head: multi_path, context: on}
    TALLER + multi-path: {pyramid: taller, head: multi_path}
    TALLER + multi-path + context: {pyramid: taller, head: multi_path, context: on}
    FPN + matched single-path: {pyramid: fpn, head: single_path_matched}
seeds: [0, 1, 2]
table:
  metrics: [mAP, parameters, macs]
  layout: checks
  transpose: true
  effects: true
  reference:  # the reference row of each claim in the text
    FPN + single-path: FPN
    FPN + multi-path: FPN + single-path
    FPN + multi-path + context: FPN + multi-path
    TALLER + multi-path: FPN + multi-path
    TALLER + multi-path + context: FPN + multi-path + context
    FPN + matched single-path: FPN + multi-path
  published:
    file: issd_table2_ablation.csv
    source: ISSD, Table II
    protocol: voc07
    train_images: 16551
    test_images: 4952
    labels: [pyramid, head, context]
    rows:
      baseline: {column: 1}
      FPN: {column: 2}
      multi-path: {column: 3}
      FPN + single-path: {column: 4}
      FPN + multi-path: {column: 5}
      FPN + multi-path + context: {column: 6}
      TALLER + multi-path: {column: 7}
      TALLER + multi-path + context: {column: 8}
