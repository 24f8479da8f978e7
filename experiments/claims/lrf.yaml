# The gains that LRF-Net reports. The schema is in the package orchestrator.study.
- claim: The scratch network
  study: lrf-table2
  pair: [LSN, SSD]
  metric: AP
  gain: 3.6
  names: [model.neck.fusion.scratch]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LSN, LRF with everything off]
- claim: The scratch network, on small objects
  study: lrf-table2
  pair: [LSN, SSD]
  metric: AP_small
  gain: 4.4
  names: [model.neck.fusion.scratch]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LSN, LRF with everything off]
- claim: The bi-directional network
  study: lrf-table2
  pair: [LSN + bi-directional, LSN]
  metric: AP
  gain: 3.0
  names: [model.neck.fusion.links, model.neck.pyramid]
- claim: Both networks
  study: lrf-table2
  pair: [LSN + bi-directional, SSD]
  metric: AP
  gain: 6.6
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LSN + bi-directional, LRF with everything off]
- claim: Both networks, on small objects
  study: lrf-table2
  pair: [LSN + bi-directional, SSD]
  metric: AP_small
  gain: 7.2
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LSN + bi-directional, LRF with everything off]
- claim: LSN on the first level alone
  study: lrf-text
  pair: [LSN on the first level, SSD]
  metric: AP
  gain: 2.2
  names: [model.neck.fusion.scratch, model.neck.fusion.depth]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LSN on the first level, LRF with everything off]
- claim: LSN on the first level alone, on small objects
  study: lrf-text
  pair: [LSN on the first level, SSD]
  metric: AP_small
  gain: 3.8
  names: [model.neck.fusion.scratch, model.neck.fusion.depth]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LSN on the first level, LRF with everything off]
- claim: LSN on every level, over the first alone
  study: lrf-text
  pair: [LSN, LSN on the first level]
  metric: AP
  gain: 1.4
  names: [model.neck.fusion.depth]
- claim: LSN over reusing conv1
  study: lrf-text
  pair: [LSN, conv1 reuse]
  metric: AP
  gain: 2.1
  names: [model.neck.fusion.scratch]
- claim: The bottom-up scheme
  study: lrf-text
  pair: [LSN + bottom-up, LSN]
  metric: AP
  gain: 1
  names: [model.neck.fusion.links]
- claim: The top-down scheme
  study: lrf-text
  pair: [LRF, LSN + bottom-up]
  metric: AP
  gain: 2
  names: [model.neck.pyramid]
- claim: FPN on standard SSD
  study: lrf-text
  pair: [SSD-FPN, SSD]
  metric: AP
  gain: 2.0
  names: [model.neck.pyramid]
- claim: The top-down scheme over FPN
  study: lrf-text
  pair: [top-down only, SSD-FPN]
  metric: AP
  gain: 2
  names: [model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [top-down only, FPN only]
- claim: Dense over cascade top-down links
  study: lrf-table3
  pair: [cascade / dense, cascade / cascade]
  metric: AP
  gain: 0.9
  names: [model.neck.pyramid.links]
- claim: Cascade over dense bottom-up links
  study: lrf-table3
  pair: [cascade / dense, dense / dense]
  metric: AP
  gain: 0.6
  names: [model.neck.fusion.links]
- claim: The chosen links over their opposite
  study: lrf-table3
  pair: [cascade / dense, dense / cascade]
  metric: AP
  gain: 2.3
  names: [model.neck.fusion.links, model.neck.pyramid.links]
- claim: LRF300 over SSD, on VGG-16
  study: lrf-table1
  pair: [LRF300 VGG-16, SSD300 VGG-16]
  metric: AP
  gain: 6.7
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LRF300 VGG-16, LRF300 VGG-16 with everything off]
- claim: LRF300 over SSD, on ResNet-101
  study: lrf-table1
  pair: [LRF300 ResNet-101, SSD300 ResNet-101]
  metric: AP
  gain: 6.3
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LRF300 ResNet-101, LRF300 ResNet-101 with everything off]
- claim: LRF512 over SSD, on VGG-16
  study: lrf-table1
  pair: [LRF512 VGG-16, SSD512 VGG-16]
  metric: AP
  gain: 7.4
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LRF512 VGG-16, LRF512 VGG-16 with everything off]
- claim: LRF512 over SSD, on ResNet-101
  study: lrf-table1
  pair: [LRF512 ResNet-101, SSD512 ResNet-101]
  metric: AP
  gain: 6.1
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LRF512 ResNet-101, LRF512 ResNet-101 with everything off]
- claim: LRF over SSD on UAVDT
  study: lrf-table4
  pair: [LRF, SSD]
  metric: AP
  gain: 4.2
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors and post-processing
  like_for_like: [LRF, LRF with everything off]
- claim: LRF over RetinaNet on UAVDT
  study: lrf-table4
  pair: [LRF, RetinaNet]
  metric: AP
  gain: 3.86
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: backbone, head, anchors and loss
  like_for_like: [LRF, LRF with everything off]
- claim: Fewer errors at IoU 0.5
  study: lrf-errors
  pair: [LRF, SSD]
  metric: C50
  gain: 7.8
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LRF, LRF with everything off]
- claim: Fewer missed objects
  study: lrf-errors
  pair: [LRF, SSD]
  metric: BG
  gain: 5.8
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LRF, LRF with everything off]
- claim: Fewer errors at IoU 0.5, on small objects
  study: lrf-errors
  pair: [LRF, SSD]
  metric: C50_small
  gain: 12.6
  names: [model.neck.fusion.scratch, model.neck.fusion.links, model.neck.pyramid]
  across: batch norm, anchors, augmentation and schedule
  like_for_like: [LRF, LRF with everything off]
