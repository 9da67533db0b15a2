# Trains one linear layer on a frozen DINOv2. DATA is a folder with a folder of images per class.
# MODEL is another vision transformer of the transformers library.
name: linear_probe
model:
  target: trainrelay.model_zoo.hub_models:LinearProbe
  args: {name: &model "${MODEL:-facebook/dinov2-small}", classes: $data.num_classes}
warm_start:
  from: {model: *model}
  into: backbone
  allow_missing: [backbone.pooler]  # the probe does not use it
  rename:  # transformers has renamed these layers since the weights were published
    .attention.attention.query.: .attention.q_proj.
    .attention.attention.key.: .attention.k_proj.
    .attention.attention.value.: .attention.v_proj.
    .attention.output.dense.: .attention.o_proj.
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
train:
  epochs: 5
  freeze: [backbone]
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 2e-3, weight_decay: 0.01}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps}
processor:
  target: trainrelay.model_zoo.processors.images:ImageClassifier
  args: {classes: $dataset.classes, size: $dataset.size}
  requirements: [pillow]
  optional: true
promote: {alias: champion}
