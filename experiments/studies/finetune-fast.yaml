# detsweep run finetune-fast --set data.path=DIRECTORY
name: finetune-fast
description: ISSD's components on the anchor-free recipe. Each row adds one to the previous row.
base: fast
set: {eval.protocol: coco}
factors:
  pyramid:
    none: {model.neck.pyramid: null}
    fpn: {}
  head:
    convs: {}
    multi_path: {model.head: {type: multi_path, paths: 8, width: 8, outputs: 8}}
  context:
    off: {}
    on: {model.neck.context: {type: context, level: c4, width: 24}}
design: cumulative
seeds: [0, 1, 2]
table: {metrics: [AP, AP50]}
