# Mask R-CNN on an ImageNet backbone. DATA is a folder with images/ and COCO's annotations.json.
# MODEL is another of timm's ResNets.
name: detection
model:
  target: trainrelay.model_zoo.detection:mask_rcnn
  args: {backbone: "${MODEL:-resnet50}", classes: $data.num_classes, masks: $data.masks}
warm_start: {from: {model: "${MODEL:-resnet50.a1_in1k}", owner: timm}, into: backbone.body}
data:
  prepare:
    target: trainrelay.model_zoo.coco:prepare
    args: {root: "${DATA}"}
  train:
    target: trainrelay.model_zoo.coco:Coco
    args: {root: "${DATA}", samples: $data.train, classes: $data.classes, size: 800, augment: true}
  val:
    target: trainrelay.model_zoo.coco:Coco
    args: {root: "${DATA}", samples: $data.val, classes: $data.classes, size: 800}
  collate: {ref: trainrelay.model_zoo.coco:collate}
  batch_size: 4
  val_batch_size: 1  # as it is served: padding to a larger neighbour would change the detections
  workers: 2
objective:
  target: trainrelay.model_zoo.detection:Detection
  args: {masks: $data.masks}
train:
  epochs: 24
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 1e-4, weight_decay: 0.05}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps}
  clip_norm: 10
export:
  batch_size: 1
  tolerance: 1e-3  # masks are sampled inside the boxes, which magnifies their rounding errors
processor:
  target: trainrelay.model_zoo.processors.images:Detector
  args: {classes: $dataset.classes, size: $dataset.size}
  requirements: [pillow]
  optional: true
promote: {alias: champion}
