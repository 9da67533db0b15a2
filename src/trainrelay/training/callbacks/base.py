"""The protocol by which anything attaches to the training loop."""

from typing import Any


class Callback:
    """The loop calls these events in the order in which they stand here. Override any of them."""

    def before_step(self) -> None:
        """The batches are on the device, and the gradients are cleared."""

    def before_forward(self) -> None:
        """Every `before_step` has run, so the batches and the learning rate are final."""

    def after_step(self) -> None:
        """The optimizer has updated the weights, and the step is counted."""

    def after_validation(self) -> None:
        """Only in a step that was validated. `TrainState.metrics` holds the result."""

    def on_end(self) -> None:
        """Only in the stage's last step."""

    def on_step_done(self) -> None:
        """Nothing more changes in this step, so the state may be saved."""

    def stateful(self) -> dict[str, Any]:
        """What a checkpoint must hold for this callback, by name. Each has a `state_dict`."""
        return {}
