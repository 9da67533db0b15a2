# A feature pyramid on a timm backbone. DATA is a folder with images/ and masks/.
# MODEL is another of timm's models.
name: segmentation
model:
  target: trainrelay.model_zoo.timm_models:Segmenter
  args: {name: &model "${MODEL:-resnet18.a1_in1k}", classes: $data.num_classes}
warm_start: {from: {model: *model, owner: timm}, into: backbone}
data:
  prepare:
    target: trainrelay.model_zoo.mask_folder:prepare
    args: {root: "${DATA}"}
  train:
    target: trainrelay.model_zoo.mask_folder:MaskFolder
    args: {root: "${DATA}", samples: $data.train, classes: $data.classes, size: 256, augment: true}
  val:
    target: trainrelay.model_zoo.mask_folder:MaskFolder
    args: {root: "${DATA}", samples: $data.val, classes: $data.classes, size: 256}
  batch_size: 16
  workers: 2
objective:
  target: trainrelay.model_zoo.objectives:Segmentation
  args: {classes: $data.num_classes}
train:
  epochs: 30
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 2e-3, weight_decay: 0.05, layer_decay: 0.3, layers: [backbone]}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps}
processor:
  target: trainrelay.model_zoo.processors.images:ImageSegmenter
  args: {classes: $dataset.classes, size: $dataset.size}
  requirements: [pillow]
  optional: true
promote: {alias: champion}
