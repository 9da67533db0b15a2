extends: tabular
name: nightly
model: {args: {members: 2, width: 32}}
data:
  batch_size: 128
train:
  epochs: null
  steps: 60
  optimizer: {args: {lr: 0.02}}
monitor: {metric: accuracy, patience: null, every: {steps: 30}}
checkpoint: {every: {steps: 30}, outage: 3}
promote:
  confidence: 0.95
  require: {accuracy: {min: 0.6}}
notify: {urls: ["${INBOX}"]}
retention: {runs: 3, versions: 2}
