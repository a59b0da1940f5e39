"""What else is inside a model's device budget."""

from collections.abc import Sequence

import torch


class Neighbours:
    """A model that has the device to itself has none. One that takes turns is given a subclass."""

    def held_bytes(self, inputs: Sequence[torch.Tensor]) -> int:
        """What cannot leave the device, other than those inputs."""
        return 0

    def make_way(self, nbytes: int | None = None) -> None:
        """Other models leave until this one can have that much, with `held_bytes`. With None, all leave."""

    def admit(self) -> None:
        """The model's plain weights are about to be moved to the device."""
