"""The names of Keras and TensorFlow variables, as PyTorch would spell them."""

from torch import Tensor

from trainrelay.warm_start.weights import Weights

_ROLES = {
    **dict.fromkeys(("kernel", "weights", "gamma", "embeddings"), "weight"),
    **dict.fromkeys(("depthwise_kernel", "depthwise_weights"), "weight"),
    **dict.fromkeys(("biases", "beta"), "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# One separable layer is two convolutions in PyTorch.
_SEPARABLE_ROLES = {
    **dict.fromkeys(("depthwise_kernel", "depthwise_weights"), "depthwise.weight"),
    **dict.fromkeys(("pointwise_kernel", "pointwise_weights"), "pointwise.weight"),
    **dict.fromkeys(("bias", "biases"), "pointwise.bias"),
}


def to_weights(variables: dict[str, Tensor]) -> Weights:
    """`variables` are named `layer/role`."""
    tensors = {}
    for name, tensor in variables.items():
        layer, slash, role = name.rpartition("/")
        separable = any(f"{layer}/pointwise_{end}" in variables for end in ("kernel", "weights"))
        role = (_SEPARABLE_ROLES if separable else _ROLES).get(role, role)
        key = f"{layer}{slash}{role}".replace("/", ".")
        tensors[name.replace("/", ".") if key in tensors else key] = tensor
    return Weights(tensors, layout="hwio")
