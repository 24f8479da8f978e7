name: issd-table1
description: >-
  ISSD, Table I. VOC2007 test, trained on 07+12. SSD on ResNet-101 has ISSD's recipe, without its
  three modules. Set data.path to the VOCdevkit directory.
base: issd320
factors:
  detector:
    SSD300: {base: ssd300}
    SSD512: {base: ssd512}
    SSD320 ResNet-101: {base: issd320, model.neck.pyramid: null, model.head: {type: plain}}
    SSD512 ResNet-101: {base: issd512, model.neck.pyramid: null, model.head: {type: plain}}
    ISSD320: {base: issd320}
    ISSD512: {base: issd512}
  context:
    off: {model.neck.context: null}
    on: {model.neck.context: {type: context}}
design:
  rows:
    SSD300: {detector: SSD300}
    SSD512: {detector: SSD512}
    SSD320 ResNet-101: {detector: SSD320 ResNet-101}
    ISSD320 without context: {detector: ISSD320}
    ISSD320: {detector: ISSD320, context: on}
    SSD512 ResNet-101: {detector: SSD512 ResNet-101}
    ISSD512 without context: {detector: ISSD512}
    ISSD512: {detector: ISSD512, context: on}
seeds: [0, 1, 2]
table:
  metrics: [mAP]
  per_class: true
  reference:
    ISSD320 without context: SSD320 ResNet-101
    ISSD320: ISSD320 without context
    ISSD512 without context: SSD512 ResNet-101
    ISSD512: ISSD512 without context
  published:
    file: issd_table1_voc2007.csv
    source: ISSD, Table I
    protocol: voc07
    train_images: 16551
    test_images: 4952
    labels: [method, context]
    note: SSD321 and SSD513 come from the DSSD paper, with its own training.
    rows:
      SSD320 ResNet-101: {method: SSD321}
      SSD512 ResNet-101: {method: SSD513}
      SSD300: {method: SSD300*}
      SSD512: {method: SSD512*}
      ISSD320 without context: {method: ISSD320, context: 0}
      ISSD320: {method: ISSD320, context: 1}
      ISSD512 without context: {method: ISSD512, context: 0}
      ISSD512: {method: ISSD512, context: 1}
