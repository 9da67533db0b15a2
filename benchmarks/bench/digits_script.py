"""What the digits recipe does, with no flow, store, resume or registry."""

import copy

import onnxruntime
import torch
from torch.utils.data import DataLoader

from trainrelay.model_zoo.digits import Digits, SmallCnn

EPOCHS = 10

torch.manual_seed(0)
model, val = SmallCnn(), Digits("val")
loader = DataLoader(Digits("train", noise=0.1), 64, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, EPOCHS * len(loader))
best, weights = 0.0, None
for _ in range(EPOCHS):
    model.train()
    for images, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        accuracy = (model.eval()(val.images).argmax(1) == torch.tensor(val.labels)).float().mean()
    if accuracy > best:
        best, weights = accuracy, copy.deepcopy(model.state_dict())

model.load_state_dict(weights)
torch.onnx.export(model, (val.images[:2],), "digits.onnx", dynamic_shapes=[{0: "batch"}])
torch.jit.script(model).save("digits.pt")
session = onnxruntime.InferenceSession("digits.onnx", providers=["CPUExecutionProvider"])
(from_onnx,) = session.run(None, {"image": val.images.numpy()})
for found in (torch.from_numpy(from_onnx), torch.jit.load("digits.pt")(val.images)):
    torch.testing.assert_close(found, model(val.images), rtol=1e-4, atol=1e-4)
