# Predicts the column TARGET from the others. DATA is a CSV, JSON Lines or Parquet file.
name: tabular
model:
  target: trainrelay.model_zoo.tabular.model:TabM
  args: {columns: $data.columns, target: $data.target}
objective:
  target: trainrelay.model_zoo.tabular.model:objective
  args: {target: $data.target}
data:
  prepare:
    target: trainrelay.model_zoo.tabular.data:prepare
    args: {path: "${DATA}", target: "${TARGET}"}
  train:
    target: trainrelay.model_zoo.tabular.data:TableRows
    args: {path: "${DATA}", prepared: $data, split: train}
  val:
    target: trainrelay.model_zoo.tabular.data:TableRows
    args: {path: "${DATA}", prepared: $data, split: val}
  batch_size: 64
  val_batch_size: 1024
train:
  epochs: 100
  optimizer: {target: torch.optim:AdamW, args: {lr: 2e-3}}
monitor: {patience: 16}
processor:
  target: trainrelay.model_zoo.processors.tabular:Tabular
  args: {columns: $data.columns, target: $data.target}
  optional: true
promote: {alias: champion}
