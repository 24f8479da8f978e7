# The gains that ISSD reports. The schema is in the package orchestrator.study.
- claim: An FPN-style pyramid
  study: issd-table2
  pair: [FPN, baseline]
  metric: mAP
  gain: 2.46
  names: [model.neck.pyramid]
- claim: Multi-path heads
  study: issd-table2
  pair: [multi-path, baseline]
  metric: mAP
  gain: 1.93
  names: [model.head]
- claim: Single-path heads on FPN
  study: issd-table2
  pair: [FPN + single-path, FPN]
  metric: mAP
  gain: 1.22
  names: [model.head]
- claim: Multi-path heads on FPN
  study: issd-table2
  pair: [FPN + multi-path, FPN]
  metric: mAP
  gain: 2.33
  names: [model.head]
- claim: Multi-path over single-path heads
  study: issd-table2
  pair: [FPN + multi-path, FPN + single-path]
  metric: mAP
  gain: 1.11
  names: [model.head]
- claim: FPN and multi-path heads together
  study: issd-table2
  pair: [FPN + multi-path, baseline]
  metric: mAP
  gain: 4.79
  names: [model.neck.pyramid, model.head]
- claim: The context module
  study: issd-table2
  pair: [FPN + multi-path + context, FPN + multi-path]
  metric: mAP
  gain: 0.72
  names: [model.neck.context]
- claim: TALLER over FPN
  study: issd-table2
  pair: [TALLER + multi-path + context, FPN + multi-path + context]
  metric: mAP
  gain: 1.19
  names: [model.backbone.levels, model.backbone.output_stride]
- claim: All three modules
  study: issd-table2
  pair: [TALLER + multi-path + context, baseline]
  metric: mAP
  gain: 6.70
  names: [model.neck.pyramid, model.head, model.neck.context, model.backbone.levels, model.backbone.output_stride]
- claim: The context module at 320
  study: issd-table1
  pair: [ISSD320, ISSD320 without context]
  metric: mAP
  gain: 0.2
  names: [model.neck.context]
- claim: ISSD320 over SSD on ResNet-101
  study: issd-table1
  pair: [ISSD320, SSD320 ResNet-101]
  metric: mAP
  gain: 1.9
  names: [model.neck.pyramid, model.head, model.neck.context]
- claim: ISSD320 over SSD on VGG-16
  study: issd-table1
  pair: [ISSD320, SSD300]
  metric: mAP
  gain: 1.5
  names: [model.neck.pyramid, model.head, model.neck.context]
  across: backbone, anchors and schedule
  like_for_like: [ISSD320, SSD320 ResNet-101]
- claim: The context module at 512
  study: issd-table1
  pair: [ISSD512, ISSD512 without context]
  metric: mAP
  gain: 0.4
  names: [model.neck.context]
- claim: ISSD512 over SSD on ResNet-101
  study: issd-table1
  pair: [ISSD512, SSD512 ResNet-101]
  metric: mAP
  gain: 1.4
  names: [model.neck.pyramid, model.head, model.neck.context]
- claim: ISSD512 over SSD on VGG-16
  study: issd-table1
  pair: [ISSD512, SSD512]
  metric: mAP
  gain: 2.5
  names: [model.neck.pyramid, model.head, model.neck.context]
  across: backbone, anchors and schedule
  like_for_like: [ISSD512, SSD512 ResNet-101]
- claim: ISSD over R-FCN on VOC2012
  study: issd-table3
  pair: [ISSD, {method: R-FCN}]
  metric: mAP
  gain: 3.4
  across: detector, which is quoted and not trained here
- claim: ISSD over DSSD513 on VOC2012
  study: issd-table3
  pair: [ISSD, {method: DSSD513}]
  metric: mAP
  gain: 1.0
  across: detector, which is quoted and not trained here
