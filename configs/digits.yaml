# A small CNN on scikit-learn's handwritten digits. It trains in seconds on a CPU.
name: digits
seed: 0
model: {target: trainrelay.model_zoo.digits:SmallCnn}
data:
  train: {target: trainrelay.model_zoo.digits:Digits, args: {split: train, noise: 0.1}}
  val: {target: trainrelay.model_zoo.digits:Digits, args: {split: val}}
  batch_size: 64
train:
  epochs: 10
  optimizer: {target: torch.optim:AdamW, args: {lr: 1e-3}}
  scheduler:
    target: torch.optim.lr_scheduler:OneCycleLR
    args: {max_lr: 1e-2, total_steps: $total_steps}
export:
  formats: [onnx, torchscript]
promote:
  alias: champion
  require: {accuracy: {min: 0.9}}
