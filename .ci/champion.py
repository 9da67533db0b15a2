"""Fails unless the digits champion in ./.trainrelay classifies held-out digits well."""

import sys
from pathlib import Path

import mlflow

from trainrelay.model_zoo.digits import Digits

mlflow.set_tracking_uri(f"sqlite:///{Path('.trainrelay/mlflow.db').resolve()}")
held_out = Digits("test")
outputs = mlflow.pyfunc.load_model("models:/digits@champion").predict(held_out.images.numpy())
accuracy = (outputs["output"].argmax(1) == held_out.labels).mean()
print(f"the champion's accuracy on {len(held_out)} held-out digits is {accuracy:.4f}")
sys.exit(0 if accuracy >= 0.97 else 1)
