name: lrf-table1
description: >-
  LRF, Table 1. COCO test-dev, which only the COCO server can score. LRF with everything off is
  added beside each SSD, as the controlled baseline. Set data.path to the COCO directory.
base: lrf300
set:
  data.eval: test-dev2017
factors:
  detector:
    SSD300 VGG-16: {base: ssd300-coco}
    LRF300 VGG-16: {base: lrf300}
    SSD300 ResNet-101: {base: ssd300-resnet101}
    LRF300 ResNet-101: {base: lrf300-resnet101}
    SSD512 VGG-16: {base: ssd512-coco}
    LRF512 VGG-16: {base: lrf512}
    SSD512 ResNet-101: {base: ssd512-resnet101}
    LRF512 ResNet-101: {base: lrf512-resnet101}
  modules:
    as in the recipe: {}
    off: {model.neck.fusion.scratch: null, model.neck.fusion.links: null, model.neck.pyramid: null}
design:
  rows:
    SSD300 VGG-16: {detector: SSD300 VGG-16}
    LRF300 VGG-16 with everything off: {detector: LRF300 VGG-16, modules: off}
    LRF300 VGG-16: {detector: LRF300 VGG-16}
    SSD300 ResNet-101: {detector: SSD300 ResNet-101}
    LRF300 ResNet-101 with everything off: {detector: LRF300 ResNet-101, modules: off}
    LRF300 ResNet-101: {detector: LRF300 ResNet-101}
    SSD512 VGG-16: {detector: SSD512 VGG-16}
    LRF512 VGG-16 with everything off: {detector: LRF512 VGG-16, modules: off}
    LRF512 VGG-16: {detector: LRF512 VGG-16}
    SSD512 ResNet-101: {detector: SSD512 ResNet-101}
    LRF512 ResNet-101 with everything off: {detector: LRF512 ResNet-101, modules: off}
    LRF512 ResNet-101: {detector: LRF512 ResNet-101}
seeds: [0, 1, 2]
table:
  metrics: [latency_ms, coco]
  reference:
    LRF300 VGG-16 with everything off: SSD300 VGG-16
    LRF300 VGG-16: LRF300 VGG-16 with everything off
    LRF300 ResNet-101 with everything off: SSD300 ResNet-101
    LRF300 ResNet-101: LRF300 ResNet-101 with everything off
    LRF512 VGG-16 with everything off: SSD512 VGG-16
    LRF512 VGG-16: LRF512 VGG-16 with everything off
    LRF512 ResNet-101 with everything off: SSD512 ResNet-101
    LRF512 ResNet-101: LRF512 ResNet-101 with everything off
  published:
    file: lrf_table1_coco_testdev.csv
    source: LRF, Table 1
    protocol: coco
    train_images: 118287
    test_images: 20288
    labels: [method, backbone, input_width, input_height]
    rows:
      SSD300 VGG-16: {method: SSD, backbone: VGG-16, input_width: 300}
      LRF300 VGG-16: {method: LRF, backbone: VGG-16, input_width: 300}
      LRF300 ResNet-101: {method: LRF, backbone: ResNet-101, input_width: 300}
      SSD512 VGG-16: {method: SSD, backbone: VGG-16, input_width: 512}
      LRF512 VGG-16: {method: LRF, backbone: VGG-16, input_width: 512}
      LRF512 ResNet-101: {method: LRF, backbone: ResNet-101, input_width: 512}
      SSD300 ResNet-101: {method: SSD, backbone: ResNet-101, input_width: 321}
      SSD512 ResNet-101: {method: SSD, backbone: ResNet-101, input_width: 513}
