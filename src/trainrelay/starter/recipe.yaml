# yaml-language-server: $schema=recipe.schema.json
name: my-model  # the MLflow experiment, and the registered model
model: {target: my_code:Net, args: {width: 32}}
data:
  train: {target: my_code:Spirals, args: {count: 3000, seed: 0}}
  val: {target: my_code:Spirals, args: {count: 600, seed: 1}}
  batch_size: 64
train:
  epochs: 10
  optimizer: {target: torch.optim:AdamW, args: {lr: 1e-2}}
processor:  # with it a version takes {"x": 0.3, "y": 0.4}, and without it tensors
  target: my_processor:Arms
  args: {classes: $dataset.classes}
export:
  formats: [onnx]  # also torchscript and pt2
promote:  # without this section nothing is registered
  alias: champion
  require: {accuracy: {min: 0.9}}
