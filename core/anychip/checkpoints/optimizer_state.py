"""An optimizer's state, between its sharded form and torch's usual one with parameter names added."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anychip.contracts import Groups, ModelParallel, Zero1
from anychip.errors import CheckpointError

# These describe how a step is computed here, not the training.
_LOCAL_KEYS = ("params", "param_names", "fused", "foreach", "capturable")


@dataclass(frozen=True)
class ShardedOptimizer:
    optimizer: torch.optim.Optimizer
    names: Mapping[torch.Tensor, str]
    sharding_of: Callable[[torch.Tensor], ModelParallel]
    zero_1: Zero1
    groups: Groups

    def _named(self) -> list[tuple[str, torch.Tensor]]:
        parameters = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        return [(self.names.get(parameter, f"#{index}"), parameter) for index, parameter in enumerate(parameters)]

    def _state_of(self, saved: dict[str, Any], index: int, name: str, parameter: torch.Tensor) -> dict[str, Any]:
        return {
            key: self.sharding_of(parameter).gather(name, value) if _per_element(value) else value
            for key, value in saved["state"].get(index, {}).items()
        }

    def _with_names(self, saved: dict[str, Any], states: dict[int, Any]) -> dict[str, Any]:
        names = [name for name, _ in self._named()]
        groups = [{**g, "param_names": [names[index] for index in g["params"]]} for g in saved["param_groups"]]
        kinds = {"class_name": type(self.optimizer).__name__, "weight_dtypes": self._weight_dtypes()}
        return {**saved, "state": states, "param_groups": groups, **kinds}

    def _weight_dtypes(self) -> list[str]:
        return sorted({str(parameter.dtype) for _, parameter in self._named()})

    def whole_state_dict(self, keep: bool) -> dict[str, Any]:
        """All processes call this; those that `keep` get it. One parameter is gathered at a time."""
        saved, states = self.optimizer.state_dict(), {}
        for index, (name, parameter) in enumerate(self._named()):
            state = self._state_of(saved, index, name, parameter)
            if (holder := self.zero_1.holder(parameter)) is not None:
                state = self.groups.data.broadcast_object(_on_host(state), holder)
            if keep and state:
                states[index] = _on_host(state)
        return self._with_names(saved, states)

    def own_state_dict(self) -> dict[str, Any]:
        """This process's share. Each parameter's state is whole, in one of the processes that hold any of it."""
        saved, named, states = self.optimizer.state_dict(), self._named(), {}
        world, width = self.groups.world, self.groups.tensor.size
        loads = [0] * world.size
        for index, size in enumerate(world.broadcast_object([parameter.numel() for _, parameter in named])):
            name, parameter = named[index]
            holder = self.zero_1.holder(parameter)
            ranks = range(world.size) if holder is None else range(holder * width, (holder + 1) * width)
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += size
            if (state := self._state_of(saved, index, name, parameter)) and writer == world.rank:
                states[index] = _on_host(state)
        return self._with_names(saved, states)

    def load_whole_state_dict(self, saved: dict[str, Any]) -> list[int]:
        """Returns, for each parameter group here, the index of the saved group that it continues."""
        named, kind = self._named(), type(self.optimizer).__name__
        if (saved_kind := saved.pop("class_name", kind)) != kind:
            raise CheckpointError(
                f"The checkpoint's optimizer is {saved_kind}, and this one is {kind}. Use the same, or load only "
                "the weights with from_pretrained."
            )
        places = _places(saved, [name for name, _ in named])
        states = {}
        for index, (name, parameter) in enumerate(named):
            state = saved["state"].get(places[name][1])
            if state and self.zero_1.holder(parameter) in (None, self.groups.data.rank):
                own = {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
                states[index] = scatter_state(self.sharding_of(parameter), name, own, parameter)

        groups, origins, last = [], [], len(saved["param_groups"]) - 1
        for position, group in enumerate(self.optimizer.state_dict()["param_groups"]):
            origins.append(places[named[group["params"][0]][0]][0] if group["params"] else min(position, last))
            settings = saved["param_groups"][origins[-1]]
            groups.append({**group, **{key: value for key, value in settings.items() if key not in _LOCAL_KEYS}})
        same_dtypes = saved.pop("weight_dtypes", None) == self._weight_dtypes()
        self.optimizer.load_state_dict({**saved, "state": states, "param_groups": groups})
        for index, state in states.items() if same_dtypes else ():
            _undo_rounding(self.optimizer.state[named[index][1]], state)
        return origins


def _undo_rounding(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """torch casts all state to its weight's type, though an optimizer may keep fp32 for weights in half precision."""
    for key, value in saved.items():
        if _per_element(value) and isinstance(loaded.get(key), torch.Tensor) and loaded[key].dtype != value.dtype:
            loaded[key] = value.to(loaded[key].device)


def _places(saved: dict[str, Any], names: list[str]) -> dict[str, tuple[int, int]]:
    """Each name's group and index in a saved state. The stock Trainer's has no names, only their order."""
    groups = saved["param_groups"]
    places = [(number, index) for number, group in enumerate(groups) for index in group["params"]]
    saved_names = [name for group in groups for name in group.get("param_names", ())] or names
    if len(places) != len(names) or set(saved_names) != set(names):
        example = "".join(f", such as {name!r}" for name in sorted(set(saved_names) ^ set(names))[:1])
        raise CheckpointError(
            f"The checkpoint's optimizer trains {len(places)} parameters and this one {len(names)}, and they "
            f"differ{example}. Train the same ones, or load only the weights with from_pretrained."
        )
    return dict(zip(saved_names, places, strict=True))


def scatter_state(
    sharding: ModelParallel, name: str, state: Mapping[str, Any], parameter: torch.Tensor
) -> dict[str, Any]:
    return {
        key: sharding.scatter(name, value, parameter) if _per_element(value) else value for key, value in state.items()
    }


def regrouped(scheduler_state: dict[str, Any], origins: list[int], saved_groups: int) -> dict[str, Any]:
    """A scheduler keeps lists with an entry for each parameter group, and a layout may split the groups."""
    return {
        key: [value[origin] for origin in origins] if isinstance(value, list) and len(value) == saved_groups else value
        for key, value in scheduler_state.items()
    }


def _per_element(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
