# LRF300 without its scratch network and fusion, but with its batch norm, anchors and training.
base: lrf300
set:
  model.neck.fusion.scratch: null
  model.neck.fusion.links: null
  model.neck.pyramid: null
