"""An optimizer's state, between its sharded form and torch's usual one with parameter names added."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anychip.contracts import Collectives, ModelParallel, Zero1
from anychip.errors import CheckpointError

# These describe how a step is computed here, not the training.
_LOCAL_KEYS = ("params", "param_names", "fused", "foreach", "capturable")


@dataclass(frozen=True)
class ShardedOptimizer:
    optimizer: torch.optim.Optimizer
    names: Mapping[torch.Tensor, str]
    sharding_of: Callable[[torch.Tensor], ModelParallel]
    zero_1: Zero1
    data_group: Collectives

    def _named(self) -> list[tuple[str, torch.Tensor]]:
        parameters = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        return [(self.names.get(parameter, f"#{index}"), parameter) for index, parameter in enumerate(parameters)]

    def whole_state_dict(self, keep: bool) -> dict[str, Any]:
        """All processes call this; those that `keep` get it. One parameter is gathered at a time."""
        saved, named = self.optimizer.state_dict(), self._named()
        states = {}
        for index, (name, parameter) in enumerate(named):
            state = {
                key: _on_host(self.sharding_of(parameter).gather(name, value) if _per_element(value) else value)
                for key, value in saved["state"].get(index, {}).items()
            }
            if (holder := self.zero_1.holder(parameter)) is not None:
                state = self.data_group.broadcast_object(state, holder)
            if keep and state:
                states[index] = state
        groups = [{**g, "param_names": [named[index][0] for index in g["params"]]} for g in saved["param_groups"]]
        return {**saved, "state": states, "param_groups": groups}

    def load_whole_state_dict(self, saved: dict[str, Any]) -> list[int]:
        """Returns, for each parameter group here, the index of the saved group that it continues."""
        named = self._named()
        places = _places(saved, [name for name, _ in named])
        states = {}
        for index, (name, parameter) in enumerate(named):
            state = saved["state"].get(places[name][1])
            if state and self.zero_1.holder(parameter) in (None, self.data_group.rank):
                states[index] = scatter_state(self.sharding_of(parameter), name, state, parameter)

        groups, origins, last = [], [], len(saved["param_groups"]) - 1
        for position, group in enumerate(self.optimizer.state_dict()["param_groups"]):
            origins.append(places[named[group["params"][0]][0]][0] if group["params"] else min(position, last))
            settings = saved["param_groups"][origins[-1]]
            groups.append({**group, **{key: value for key, value in settings.items() if key not in _LOCAL_KEYS}})
        self.optimizer.load_state_dict({**saved, "state": states, "param_groups": groups})
        return origins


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


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
