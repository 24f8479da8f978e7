name: issd-table4
description: >-
  ISSD, Table IV. Accuracy and speed on VOC2007 test. Its runs are those of Tables I and II.
  Set data.path to the VOCdevkit directory.
base: issd320
factors:
  detector:
    ISSD320 ResNet-50: {base: issd320-resnet50}
    ISSD320 ResNet-101: {base: issd320}
    ISSD512 ResNet-101: {base: issd512}
design:
  rows:
    ISSD320 ResNet-50: {detector: ISSD320 ResNet-50}
    ISSD320 ResNet-101: {detector: ISSD320 ResNet-101}
    ISSD512 ResNet-101: {detector: ISSD512 ResNet-101}
seeds: [0, 1, 2]
table:
  metrics: [mAP, fps]
  reference: previous
  published:
    file: issd_table4_speed.csv
    source: ISSD, Table IV
    protocol: voc07
    train_images: 16551
    test_images: 4952
    labels: [method, backbone, input_width, input_height, gpu]
    note: The mAP of SSD321, SSD513 and R-FCN is as printed; Table I has 77.1, 80.6 and 80.5.
    rows:
      ISSD320 ResNet-50: {method: ISSD320, backbone: ResNet-50}
      ISSD320 ResNet-101: {method: ISSD320, backbone: ResNet-101}
      ISSD512 ResNet-101: {method: ISSD512, backbone: ResNet-101}
