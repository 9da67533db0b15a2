"""Writes fixtures/ with the real libraries, which the tests themselves do not need.

From the repository's root, in an environment that has torch and the library:

    python -m tests.warm_start.write_fixtures NAME...

Each folder gets the library's files, and `expected.npz` with inputs and the library's outputs.
"""

import argparse
import copy
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from tests.warm_start.models import Net

FIXTURES = Path(__file__).parent / "fixtures"
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(2, 3, 8, 8)).astype("float32")
BATCH = torch.from_numpy(IMAGES)


def outputs(model):
    return copy.deepcopy(model).eval()(BATCH).detach().numpy()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(BATCH).square().mean().backward()
        optimizer.step()


# Each trainer saves after 4 steps of AdamW(lr=0.01), and `continued` is its model after 6.


def lightning(folder):
    import lightning as pl
    from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
    from omegaconf import OmegaConf

    seen = {}

    class Module(pl.LightningModule):
        def __init__(self, config, arguments):
            super().__init__()
            self.save_hyperparameters()
            self.model = Net()

        def training_step(self, batch):
            self.log("score", float(self.global_step))
            return self.model(batch).square().mean()

        def on_train_batch_end(self, *_):
            seen[self.global_step] = outputs(self.model)
            seen[self.global_step, "ema"] = outputs(averaging._average_model.module.model)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    config = OmegaConf.create({"lr": 0.01, "sizes": [1, 2], "name": "net"})
    averaging = WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    saving = ModelCheckpoint(monitor="score", mode="max", save_top_k=-1, filename="{step}")
    trainer = pl.Trainer(max_epochs=3, callbacks=[averaging, saving], logger=False)
    # Lightning records its folder in the file, so give it one that says nothing about this machine.
    saving.dirpath = "saved"
    module = Module(config, argparse.Namespace(data=Path("data")))
    trainer.fit(module, torch.utils.data.DataLoader([BATCH, BATCH], batch_size=None))
    shutil.copy("saved/step=4.ckpt", folder / "model.ckpt")
    return {"outputs": seen[4, "ema"], "ema": seen[4, "ema"], "continued": seen[6]}


def fvcore(folder):
    from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    saving = PeriodicCheckpointer(Checkpointer(model, ".", optimizer=optimizer), period=4)
    for iteration in range(4):
        train(model, optimizer, 1)
        saving.step(iteration)
    shutil.copy("model_0000003.pth", folder / "model.pth")
    saved = outputs(model)
    train(model, optimizer, 2)
    return {"outputs": saved, "continued": outputs(model)}


def mmengine(folder):
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.model = Net()

        def forward(self, images, mode):
            return {"loss": self.model(images).square().mean()}

    def run(epochs):
        torch.manual_seed(0)
        runner = Runner(
            Model(),
            work_dir=".",
            train_dataloader=torch.utils.data.DataLoader([{"images": BATCH}] * 2, batch_size=None),
            optim_wrapper={"optimizer": {"type": "AdamW", "lr": 0.01}},
            train_cfg={"by_epoch": True, "max_epochs": epochs},
            default_hooks={"sampler_seed": None, "checkpoint": None},
            custom_hooks=[{"type": "EMAHook", "momentum": 0.5}],
        )
        runner.train()
        return runner

    runner = run(2)
    runner.save_checkpoint(str(folder), "model.pth", meta={"epoch": 2})
    ema = next(hook for hook in runner.hooks if hasattr(hook, "ema_model")).ema_model
    averaged = outputs(ema.module.model)
    return {"outputs": averaged, "ema": averaged, "continued": outputs(run(3).model.model)}


def mmcv(folder):
    from mmcv.runner import save_checkpoint

    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train(model, optimizer, 4)
    meta = {"epoch": 2, "iter": 4, "hook_msgs": {"best_score": np.float64(0.75)}}
    save_checkpoint(model, str(folder / "model.pth"), optimizer, meta)
    saved = outputs(model)
    train(model, optimizer, 2)
    return {"outputs": saved, "continued": outputs(model)}


def detectron2(folder):
    from detectron2 import modeling
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.engine import SimpleTrainer
    from detectron2.layers import ShapeSpec
    from detectron2.modeling.backbone import resnet
    from detectron2.modeling.proposal_generator import StandardRPNHead
    from detectron2.modeling.roi_heads import box_head, fast_rcnn, mask_head

    stem = resnet.BasicStem(3, 2, "FrozenBN")
    block = resnet.BottleneckBlock(2, 4, bottleneck_channels=2, norm="FrozenBN")
    region, tree = ShapeSpec(channels=2, height=2, width=2), torch.nn.ModuleDict
    rpn = StandardRPNHead(in_channels=2, num_anchors=1)
    coder = modeling.box_regression.Box2BoxTransform((1, 1, 1, 1))
    heads = {
        "box_head": box_head.FastRCNNConvFCHead(region, conv_dims=[], fc_dims=[3, 3]),
        "box_predictor": fast_rcnn.FastRCNNOutputLayers(3, box2box_transform=coder, num_classes=2),
        "mask_head": mask_head.MaskRCNNConvUpsampleHead(region, num_classes=2, conv_dims=[2, 2]),
    }
    backbone = modeling.FPN(resnet.ResNet(stem, [[block]], out_features=["res2"]), ["res2"], 2)
    model = tree({"backbone": backbone, "proposal_generator": tree({"rpn_head": rpn})})
    model["roi_heads"] = tree(heads)

    # Caffe2 no longer installs. The blobs are named as it named them, and Detectron2 reads them.
    frozen = {
        "res2_0_branch1": (4, 2, 1, 1),
        "res2_0_branch2a": (2, 2, 1, 1),
        "res2_0_branch2b": (2, 2, 3, 3),
        "res2_0_branch2c": (4, 2, 1, 1),
    }
    biased = {
        "fpn_inner_res2_0_sum_lateral": (2, 4, 1, 1),
        "fpn_res2_0_sum": (2, 2, 3, 3),
        "conv_rpn_fpn2": (2, 2, 3, 3),
        "rpn_cls_logits_fpn2": (1, 2, 1, 1),
        "rpn_bbox_pred_fpn2": (4, 2, 1, 1),
        "fc6": (3, 8),
        "fc7": (3, 3),
        "cls_score": (3, 3),
        "bbox_pred": (12, 3),
        "_[mask]_fcn1": (2, 2, 3, 3),
        "conv5_mask": (2, 2, 2, 2),
        "mask_fcn_logits": (3, 2, 1, 1),
    }
    shapes = {"conv1_w": (2, 3, 7, 7), "res_conv1_bn_s": (2,), "res_conv1_bn_b": (2,)}
    for name, shape in frozen.items():
        shapes |= {f"{name}_w": shape, f"{name}_bn_s": shape[:1], f"{name}_bn_b": shape[:1]}
    for name, shape in biased.items():
        shapes |= {f"{name}_w": shape, f"{name}_b": shape[:1]}
    # Mostly positive, so that no ReLU hides the layers before it.
    blobs = {name: RANDOM.uniform(-0.2, 0.8, s).astype("float32") for name, s in shapes.items()}
    blobs["fc6_w_momentum"] = blobs["fc6_w"] * 0
    (folder / "caffe2.pkl").write_bytes(pickle.dumps({"blobs": blobs, "cfg": "MODEL: {}"}, 2))
    DetectionCheckpointer(model).load(str(folder / "caffe2.pkl"))

    def run():
        x = model.eval()["backbone"](BATCH)["p2"]
        (objectness,), (deltas,) = rpn([x])
        boxes = heads["box_predictor"](heads["box_head"](x))
        found = (objectness, deltas, *boxes, heads["mask_head"].layers(x))
        return torch.cat([output.flatten(1) for output in found], 1).detach().numpy()

    expected = run()
    arrays = {key: value.numpy() for key, value in model.state_dict().items()}
    (folder / "zoo.pkl").write_bytes(pickle.dumps({"model": arrays, "__author__": "trainrelay"}))
    DetectionCheckpointer(model).load(str(folder / "zoo.pkl"))
    np.testing.assert_array_equal(run(), expected)

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = Net()

        def forward(self, images):
            return self.model(images).square().mean()

    small = Loss()
    groups = [{"params": [parameter]} for parameter in small.parameters()]
    trainer = SimpleTrainer(small, [BATCH] * 6, torch.optim.AdamW(groups, lr=0.01))
    trainer.train(0, 4)
    # DefaultTrainer's nesting, without the data sets and the configuration that it needs.
    outer = argparse.Namespace(state_dict=lambda: {"_trainer": trainer.state_dict()})
    DetectionCheckpointer(small, ".", trainer=outer).save("model", iteration=3)
    shutil.copy("model.pth", folder)
    saved = outputs(small.model)
    trainer.train(4, 6)
    return {"detector": expected, "outputs": saved, "continued": outputs(small.model)}


def keras_model(keras):
    layers = keras.layers
    images, ids = keras.Input((8, 8, 3)), keras.Input((), dtype="int32")
    x = layers.BatchNormalization(name="bn")(layers.Conv2D(3, 3, name="conv")(images))
    x = layers.DepthwiseConv2D(2, depth_multiplier=2, name="dw")(layers.Activation("tanh")(x))
    x = layers.Conv2DTranspose(4, 2, 2, name="up")(layers.SeparableConv2D(4, 2, name="sep")(x))
    x = layers.GlobalAveragePooling2D()(x) + layers.Embedding(4, 4, name="table")(ids)
    inner = keras.Sequential(
        [keras.Input((4,)), layers.Dense(4, "tanh", name="hidden")], name="inner"
    )
    x = layers.Dense(2, name="out")(inner(layers.LayerNormalization(name="norm")(x)))
    model = keras.Model([images, ids], x, name="net")
    arrays = [RANDOM.normal(size=array.shape) for array in model.get_weights()]
    model.set_weights([abs(array) if array.ndim == 1 else array for array in arrays])
    inputs = {"images": IMAGES.transpose(0, 2, 3, 1), "ids": np.array([1, 3])}
    return model, {**inputs, "outputs": np.asarray(model(list(inputs.values())))}


def keras3(folder):
    import keras
    import tensorflow as tf

    model, expected = keras_model(keras)
    model.save(folder / "model.h5")
    model.save_weights(folder / "model.weights.h5")
    model.save(folder / "model.keras")
    tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))

    attention = keras.layers.MultiHeadAttention(2, 2, name="attention")
    tokens = keras.Input((3, 4))
    model = keras.Model(tokens, attention(tokens, tokens))
    model.set_weights([RANDOM.normal(size=array.shape) for array in model.get_weights()])
    model.save(folder / "attention.h5")
    tokens = RANDOM.normal(size=(2, 3, 4)).astype("float32")
    return {**expected, "tokens": tokens, "attended": np.asarray(model(tokens))}


def keras2(folder):
    import tensorflow as tf
    import tf_keras

    model, expected = keras_model(tf_keras)
    model.save_weights(str(folder / "model.h5"))
    tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))
    return expected


def tensorflow(folder):
    import tensorflow as tf

    v1 = tf.compat.v1
    shapes = {"conv/weights": (3, 3, 3, 3), "conv/biases": (3,), "fc/kernel": (3, 3)}
    arrays = {name: RANDOM.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    images = IMAGES.transpose(0, 2, 3, 1)

    def forward(kernel, bias, dense):
        x = tf.tanh(tf.nn.conv2d(images, kernel, 1, "VALID") + bias)
        return tf.reduce_mean(x, (1, 2)) @ dense

    with tf.Graph().as_default(), v1.Session() as session:
        result = forward(*(v1.Variable(array, name=name) for name, array in arrays.items()))
        v1.train.AdamOptimizer().minimize(result, v1.train.create_global_step())
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(
            session, str(folder / "v1"), write_meta_graph=False, write_state=False
        )
        expected = session.run(result)

    kernel, bias, dense = map(tf.Variable, arrays.values())
    node = tf.train.Checkpoint
    node(model=node(conv=node(kernel=kernel, bias=bias), fc=node(kernel=dense))).write(
        str(folder / "v2")
    )
    np.testing.assert_allclose(forward(kernel, bias, dense), expected, atol=1e-6)
    return {"outputs": expected}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        target = FIXTURES.resolve() / name
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            np.savez(target / "expected.npz", **{"images": IMAGES, **globals()[name](target)})
            os.chdir(target)
