# Two convolutions with pooling on Fashion-MNIST. The test set is never read here:
# benchmarks/fashion_mnist.py scores the exported file on it.
# FASHION_MNIST names a folder with the IDX files; without it they are downloaded to the cache.
name: fashion_mnist
model: {target: trainrelay.model_zoo.fashion_mnist:conv_net}
data:
  train:
    target: trainrelay.model_zoo.fashion_mnist:FashionMNIST
    args: {split: train, folder: "${FASHION_MNIST:-}"}
  val:
    target: trainrelay.model_zoo.fashion_mnist:FashionMNIST
    args: {split: val, folder: "${FASHION_MNIST:-}"}
  batch_size: 128
objective:
  target: trainrelay.model_zoo.objectives:Classification
  args: {label_smoothing: 0.1}
train:
  epochs: 10
  optimizer:
    target: trainrelay.model_zoo.optim:grouped
    args: {model: $model, lr: 3e-3}
  scheduler:
    target: trainrelay.model_zoo.optim:WarmupCosine
    args: {total_steps: $total_steps}
  channels_last: true
promote:
  require: {accuracy: {min: 0.916}}
