# The digits recipe, with its training process killed once on the way.
extends: digits
train:
  hooks:
    - {target: trainrelay.model_zoo.faults:KillOnce, args: {step: 120}}
checkpoint:
  every: {steps: 50}
