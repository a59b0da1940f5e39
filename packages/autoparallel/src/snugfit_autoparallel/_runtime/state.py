"""The weights, gradients and optimizer state of a model that `snugfit.fit` has on a mesh.

Each weight is divided by rows over all the ranks. That takes the least memory, and does not depend on any
call, so a checkpoint can be loaded before the first. A weight whose state does not fit lives on the host, and
is updated there.
"""

import math
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed, has_running_statistics, storage_id
from snugfit.internal.devices import CPU, hardware
from snugfit.internal.memory import elementwise_keys, is_fused, step_memory
from snugfit.internal.planning import DeviceOptions, Placement
from snugfit.internal.ranks import local_of, with_local
from snugfit.plugin import TensorMetadata
from snugfit_autoparallel._comm.courier import Courier
from snugfit_autoparallel._comm.operators import stages
from snugfit_autoparallel._comm.rank import members
from snugfit_autoparallel._comm.weights import SharedWeight, Sharers, gathered
from snugfit_autoparallel._lower.program import Fetch
from snugfit_autoparallel._mesh import Mesh, collective_seconds
from snugfit_autoparallel._runtime.agreement import first_ranks_value
from snugfit_autoparallel._runtime.parameters import Parameters
from snugfit_autoparallel._spec import REPLICATED, ShardingSpec, Split
from snugfit_autoparallel._torch_private import become


class MeshState(Sealed):
    def __init__(self, parameters: Parameters, asked: DeviceOptions) -> None:
        """It changes nothing until `take_over`."""
        self.parameters, self.optimizer, self.device = parameters, asked.optimizer, parameters.device
        model, self._hardware, self._courier = parameters.model, hardware(self.device), Courier.current()
        given = dict(model.named_parameters())
        norms = {
            id(x) for m in model.modules() if has_running_statistics(m) for x in m.parameters(recurse=False)
        }
        is_cast = {name: x.is_floating_point() and id(x) not in norms for name, x in given.items()}
        self.dtypes = {name: (is_cast[name] and asked.dtype) or x.dtype for name, x in given.items()}
        """Those to compute in."""
        least = torch.float32 if asked.dtype is not None else torch.bool
        steps = step_memory(self.optimizer, least) if self.optimizer else {}
        self.specs = {name: rows_spec(x, len(parameters.rank.mesh_shape)) for name, x in given.items()}
        self._stored = {
            name: TensorMetadata(
                shape := self.specs[name].local_shape(x.shape, parameters.rank.mesh_shape),
                (1,) * len(shape),
                torch.promote_types(self.dtypes[name], least) if id(x) in steps else self.dtypes[name],
                self.device,
            )
            for name, x in given.items()
        }
        """The first rank's, which are the largest."""
        self._nbytes = {name: self._hardware.rounded(each.nbytes) for name, each in self._stored.items()}
        self.factors = {
            name: steps[id(x)].state_bytes / max(x.numel() * self._stored[name].dtype.itemsize, 1)
            for name, x in given.items()
            if id(x) in steps
        }
        """For each weight that is trained: its optimizer state, as a multiple of itself."""
        is_plain = self.optimizer is not None and not is_fused(self.optimizer)
        self.has_temporaries = is_plain and any(self.factors.values())
        """In the optimizer's step."""
        self.on_host: list[str] = []
        self.serving_bytes = 0
        """What it takes to serve another rank that needs a weight when this one does not."""
        self._buffer_bytes = sum(self._hardware.rounded(each.nbytes) for each in model.buffers())
        self._placements = lru_cache(1)(self._placed)
        self._storages: list[int] = []
        self._shared: dict[tuple[str, str], SharedWeight] = {}

    def _sizes(self, name: str) -> tuple[int, int, int]:
        """Of the weight, its gradient and its optimizer state."""
        factor, size = self.factors.get(name, 0), self._stored[name].nbytes
        rows = math.ceil(factor)
        state = rows * self._hardware.rounded(math.ceil(size * factor / max(rows, 1)))
        return self._nbytes[name], self._nbytes[name] * (name in self.factors), state

    def placements(self) -> list[Placement]:
        return self._placements(frozenset(self.on_host))

    def _placed(self, away: frozenset[str]) -> list[Placement]:
        sides = ([self._sizes(x) for x in self._stored if (x in away) == side] for side in (False, True))
        device, host = ([sum(each[at] for each in side) for at in range(3)] for side in sides)
        device[0] += self._buffer_bytes
        return list(map(Placement, ("weights", "gradients", "optimizer state"), device, host))

    def step_bytes(self) -> int:
        """While the optimizer runs."""
        trained = [self._nbytes[name] for name in self.factors if name not in self.on_host]
        temporaries = self._hardware.update_bytes(trained) * self.has_temporaries
        return sum(each.device_bytes for each in self.placements()) + temporaries

    def idle_bytes(self, read: Container[str]) -> int:
        """Of the buffers, and of the other weights with their optimizer state."""
        idle = (self._sizes(name) for name in self._stored if name not in read and name not in self.on_host)
        return self._buffer_bytes + sum(weight + state for weight, _, state in idle)

    def with_gradients(self) -> list[str]:
        return [name for name in self.factors if self.parameters.named[name].grad is not None]

    def gradient_bytes(self, names: Iterable[str]) -> int:
        """On the device."""
        return sum(map(self._nbytes.__getitem__, set(names).difference(self.on_host)))

    def leaving(self, wanted_bytes: int, host_bytes: int) -> list[str]:
        """The weights whose move to the host frees that much during a call, or as much as can be."""
        chosen, room = [], host_bytes - sum(each.host_bytes for each in self.placements())
        for name in reversed(self._stored) if self._hardware.has_own_memory else ():
            weight, gradient, state = self._sizes(name)
            if wanted_bytes > 0 and name not in self.on_host and weight + gradient + state <= room:
                chosen.append(name)
                wanted_bytes, room = wanted_bytes - weight - state, room - weight - gradient - state
        return chosen

    def take_over(self) -> None:
        parameters, optimizer = self.parameters, self.optimizer
        names = {id(each): name for name, each in parameters.model.named_parameters()}
        parameters.take_over(
            {x: (self.specs[x], value.dtype, self._place_of(x)) for x, value in self._stored.items()}
        )
        for name, each in parameters.named.items():
            each.requires_grad_(name in self.factors)
        parameters.show_as(self.dtypes)
        self.follow_weights()
        if optimizer is None:
            return
        keys = elementwise_keys(optimizer.state.items())
        for group in optimizer.param_groups:
            for at, old in enumerate(group["params"]):
                group["params"][at] = new = parameters.named[name := names[id(old)]]
                if state := optimizer.state.pop(old, None):
                    spread = {key: self._spread(x, name, new) for key, x in state.items() if key in keys}
                    optimizer.state[new] = state | spread

    def _spread(self, value: Any, name: str, weight: DTensor) -> Any:
        if not isinstance(value, Tensor) or value.shape != weight.shape:
            return value
        whole = first_ranks_value(value, value.detach, self.device)
        return self.parameters.spread(whole, self.specs[name], weight.dtype, weight.device)

    def move_to_host(self, names: Sequence[str]) -> None:
        for name in names:
            weight = self.parameters.named[name]
            gradient, weight.grad = weight.grad, None
            state = self.optimizer.state.get(weight, {}) if self.optimizer else {}
            become(weight, with_local(weight, local_of(weight).cpu()).requires_grad_(weight.requires_grad))
            weight.grad = None if gradient is None else with_local(weight, local_of(gradient).cpu())
            state.update({key: _on_host(each) for key, each in state.items() if isinstance(each, Tensor)})
            self.on_host.append(name)
        self.follow_weights()

    def follow_weights(self) -> bool:
        """Whether any lies in other memory than before, as after `model.cpu()` and back."""
        shards = {name: local_of(each) for name, each in self.parameters.named.items()}
        if (storages := list(map(storage_id, shards.values()))) == self._storages:
            return False
        for name, shard in shards.items():
            if shard.device != (place := self._place_of(name)):
                raise SnugfitError(f"{name!r} was moved to {shard.device}, but its shards belong on {place}.")
        for shared in self._shared.values():
            shared.follow()
        self._storages = storages
        return True

    def _place_of(self, name: str) -> torch.device:
        return CPU if name in self.on_host else self.device

    def fetches(self, axes: Sequence[int], links: Mesh) -> dict[str, Fetch]:
        """What gathers each weight along these axes of the mesh. All ranks ask together."""
        mesh, rank = self.parameters.device_mesh, self.parameters.rank
        group = self._courier.group(members(mesh, axes)).group_name if axes else ""
        places = product(
            *(range(n) if on in axes else [rank.coordinate[on]] for on, n in enumerate(rank.mesh_shape))
        )
        ordered = sorted(places, key=lambda place: int(mesh.mesh[place]))
        found = {}
        for name, weight in self.parameters.named.items():
            spec, dtype = self.specs[name], self.dtypes[name]
            rows = tuple((spec.ranges(weight.shape, rank.mesh_shape, x) or [range(0)])[0] for x in ordered)
            nbytes = len(rows) * max(map(len, rows)) * weight.shape[1:].numel() * dtype.itemsize
            seconds = sum(
                collective_seconds(
                    links, "all_gather", on, nbytes / math.prod(rank.mesh_shape[x] for x in axes if x > on)
                )
                for on in axes
            )
            sharers = Sharers(group, ordered.index(rank.coordinate), rows, seconds)
            if len(rows) > 1 and (name, group) not in self._shared:
                like = TensorMetadata((), (), dtype, self.device)
                self._shared[name, group] = SharedWeight(weight, sharers, like)
                # This rank's sum is alive beside the whole and the backend's copy, then beside a cast.
                rounded, own = self._hardware.rounded, nbytes // len(rows)
                beside = max(rounded(nbytes) * (1 + stages(group, self.device)), self._nbytes[name])
                self.serving_bytes = max(self.serving_bytes, rounded(own) + beside)
            read = partial(gathered, sharers=sharers, dtype=dtype, device=self.device)
            found[name] = Fetch(TensorMetadata.of(local_of(weight)), read)
        return found


def rows_spec(weight: Tensor, axes: int) -> ShardingSpec:
    return ShardingSpec((Split(0) if weight.ndim else REPLICATED,) * axes)


def _on_host(tensor: Tensor) -> Any:
    return with_local(tensor, local_of(tensor).cpu()) if isinstance(tensor, DTensor) else tensor.cpu()


def check_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
    own = set(map(id, model.parameters()))
    if optimizer and any(id(each) not in own for group in optimizer.param_groups for each in group["params"]):
        raise SnugfitError("The optimizer has a weight that is not among the model's parameters.")
    if any(each.grad is not None for each in model.parameters()):
        raise SnugfitError("The model has gradients of each rank's own. Call zero_grad() before snugfit.fit.")
