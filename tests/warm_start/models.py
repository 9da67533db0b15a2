"""Tiny PyTorch models, and the twins of those that other libraries wrote to fixtures/."""

import torch
from torch import nn


def tree(**children):
    return nn.ModuleDict(children)


class Net(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh())
        self.head = nn.Linear(4, classes)

    def forward(self, images):
        return self.head(self.backbone(images).mean((2, 3)))


class KerasTwin(nn.Module):
    """Its square kernels fit whether or not they are transposed, so only outputs can tell."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3)
        self.bn = nn.BatchNorm2d(3, eps=1e-3)
        self.dw = nn.Conv2d(3, 6, 2, groups=3)
        self.sep = tree(
            depthwise=nn.Conv2d(6, 6, 2, groups=6, bias=False), pointwise=nn.Conv2d(6, 4, 1)
        )
        self.up = nn.ConvTranspose2d(4, 4, 2, stride=2)
        self.table = nn.Embedding(4, 4)
        self.norm = nn.LayerNorm(4, eps=1e-3)
        self.inner = tree(hidden=nn.Linear(4, 4))
        self.out = nn.Linear(4, 2)

    def forward(self, images, ids):
        x = self.dw(self.bn(self.conv(images.permute(0, 3, 1, 2))).tanh())
        x = self.up(self.sep.pointwise(self.sep.depthwise(x))).mean((2, 3))
        return self.out(self.inner.hidden(self.norm(x + self.table(ids))).tanh())


class FrozenConv(nn.Conv2d):
    def __init__(self, inputs, outputs, size, stride=1):
        super().__init__(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.norm(super().forward(x))


class DetectronTwin(nn.Module):
    """A Mask R-CNN's layers under Detectron2's names, with its heads fed directly."""

    def __init__(self):
        super().__init__()
        block = tree(
            shortcut=FrozenConv(2, 4, 1),
            conv1=FrozenConv(2, 2, 1),
            conv2=FrozenConv(2, 2, 3),
            conv3=FrozenConv(2, 4, 1),
        )
        self.backbone = tree(
            bottom_up=tree(stem=tree(conv1=FrozenConv(3, 2, 7, 2)), res2=nn.ModuleList([block])),
            fpn_lateral2=nn.Conv2d(4, 2, 1),
            fpn_output2=nn.Conv2d(2, 2, 3, padding=1),
        )
        self.proposal_generator = tree(
            rpn_head=tree(
                conv=nn.Conv2d(2, 2, 3, padding=1),
                objectness_logits=nn.Conv2d(2, 1, 1),
                anchor_deltas=nn.Conv2d(2, 4, 1),
            )
        )
        self.roi_heads = tree(
            box_head=tree(fc1=nn.Linear(8, 3), fc2=nn.Linear(3, 3)),
            box_predictor=tree(cls_score=nn.Linear(3, 3), bbox_pred=nn.Linear(3, 8)),
            mask_head=tree(
                mask_fcn1=nn.Conv2d(2, 2, 3, padding=1),
                deconv=nn.ConvTranspose2d(2, 2, 2, 2),
                predictor=nn.Conv2d(2, 2, 1),
            ),
        )

    def forward(self, images):
        body, rpn, heads = self.backbone.bottom_up, self.proposal_generator.rpn_head, self.roi_heads
        x = nn.functional.max_pool2d(body.stem.conv1(images).relu(), 3, 2, 1)
        block = body.res2[0]
        x = (block.conv3(block.conv2(block.conv1(x).relu()).relu()) + block.shortcut(x)).relu()
        x = self.backbone.fpn_output2(self.backbone.fpn_lateral2(x))
        box = heads.box_head.fc2(heads.box_head.fc1(x.flatten(1)).relu()).relu()
        mask = heads.mask_head.deconv(heads.mask_head.mask_fcn1(x).relu()).relu()
        outputs = (
            rpn.objectness_logits(rpn.conv(x).relu()),
            rpn.anchor_deltas(rpn.conv(x).relu()),
            heads.box_predictor.cls_score(box),
            heads.box_predictor.bbox_pred(box),
            heads.mask_head.predictor(mask),
        )
        return torch.cat([output.flatten(1) for output in outputs], 1)
