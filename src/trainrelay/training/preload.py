"""Work that each training process would repeat. The fork server imports this, and does it once."""

import torchmetrics

from trainrelay import torch_compat

torch_compat.warm_up_optimizers()
torchmetrics.MeanMetric()  # The first metric reads the versions of the installed packages.
