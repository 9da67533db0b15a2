# Fine-tunes a timm model. DATA is a folder with a folder of images for each class.
# MODEL is another of timm's models.
name: image_classifier
model:
  target: trainrelay.model_zoo.timm_models:Classifier
  args: {name: &model "${MODEL:-resnet18.a1_in1k}", classes: $data.num_classes}
warm_start: {from: {model: *model, owner: timm}, into: backbone}
data:
  prepare:
    target: trainrelay.model_zoo.image_folder:prepare
    args: {root: "${DATA}"}
  train:
    target: trainrelay.model_zoo.image_folder:ImageFolder
    args: {root: "${DATA}", samples: $data.train, classes: $data.classes, size: 224, augment: true}
  val:
    target: trainrelay.model_zoo.image_folder:ImageFolder
    args: {root: "${DATA}", samples: $data.val, classes: $data.classes, size: 224}
  batch_size: 32
  workers: 2
objective:
  target: trainrelay.model_zoo.objectives:Mixup
  args: {alpha: 0.2, label_smoothing: 0.1}
train:
  epochs: 10
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 2e-3, weight_decay: 0.05, layer_decay: 0.85}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps}
processor:
  target: trainrelay.model_zoo.processors.images:ImageClassifier
  args: {classes: $dataset.classes, size: $dataset.size}
  requirements: [pillow]
  optional: true
promote: {alias: champion}
