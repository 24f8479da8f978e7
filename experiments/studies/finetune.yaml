# detsweep run finetune --set data.path=DIRECTORY
name: finetune
description: ISSD's components on ResNet-18. Each row adds one to the previous row.
base: small
factors:
  pyramid:
    none: {}
    fpn: {model.neck.pyramid: {type: top_down}}
  head:
    plain: {}
    multi_path: {model.head: {type: multi_path}}
  context:
    off: {}
    on: {model.neck.context: {type: context}}
design: cumulative
seeds: [0]
