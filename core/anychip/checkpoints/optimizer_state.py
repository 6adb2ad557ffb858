"""Converts an optimizer's state between its shards and torch's usual state dict, with parameter names added."""

import torch

from anychip.batching.tensors import to_host
from anychip.checkpoints.files import Contents
from anychip.errors import CheckpointError
from anychip.layout.placed_optimizer import PlacedOptimizer, optimized_weights, scatter_state

# These describe how a step is computed here, not the training.
_LOCAL_KEYS = ("params", "param_names", "fused", "foreach", "capturable")


class OptimizerState:
    def __init__(self, placed: PlacedOptimizer) -> None:
        self._placed, self._optimizer, self._mesh = placed, placed.optimizer, placed.mesh
        self._parameters, names = optimized_weights(placed.optimizer), placed.names()
        self._names = [names.get(parameter, f"#{index}") for index, parameter in enumerate(self._parameters)]
        self._holders = [placed.zero_1.holder(parameter) for parameter in self._parameters]
        self._kind = type(placed.optimizer).__name__
        self._dtypes = sorted({str(parameter.dtype) for parameter in self._parameters})

    def gather_all(self, keep: bool) -> Contents:
        """Gather all state, one parameter at a time. All ranks call this, and those that `keep` get it."""
        saved, states = self._optimizer.state_dict(), {}
        for index, holder in enumerate(self._holders):
            state = self._gather(saved, index)
            if holder is not None:
                state = self._mesh.data.broadcast_object(to_host(state), holder)
            if keep and state:
                states[index] = to_host(state)
        return self._with_names(saved, states)

    def gather_own(self) -> Contents:
        """Gather the state that this rank writes. Each parameter's goes to one of the ranks that hold any of it."""
        saved, states = self._optimizer.state_dict(), {}
        world, width = self._mesh.world, self._mesh.tensor.size
        loads = [0] * world.size
        sizes = world.broadcast_object([parameter.numel() for parameter in self._parameters])
        for index, holder in enumerate(self._holders):
            ranks = range(world.size) if holder is None else range(holder * width, (holder + 1) * width)
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += sizes[index]
            if (state := self._gather(saved, index)) and writer == world.rank:
                states[index] = to_host(state)
        return self._with_names(saved, states)

    def _gather(self, saved: Contents, index: int) -> Contents:
        sharding = self._placed.sharding_of(self._parameters[index])
        return {
            key: sharding.gather(self._names[index], value) if _is_per_element(value) else value
            for key, value in saved["state"].get(index, {}).items()
        }

    def _with_names(self, saved: Contents, states: dict[int, Contents]) -> Contents:
        groups = [{**g, "param_names": [self._names[index] for index in g["params"]]} for g in saved["param_groups"]]
        return {
            **saved,
            "state": states,
            "param_groups": groups,
            "class_name": self._kind,
            "weight_dtypes": self._dtypes,
        }

    def load(self, saved: Contents) -> list[int]:
        """Load this rank's shards. Returns, for each parameter group, the saved group that it continues."""
        if (saved_kind := saved.pop("class_name", self._kind)) != self._kind:
            raise CheckpointError(
                f"The checkpoint's optimizer is {saved_kind}, and this one is {self._kind}. Use the same, or load "
                "only the weights with from_pretrained."
            )
        places, states = _saved_places(saved, self._names), {}
        for index, (name, parameter) in enumerate(zip(self._names, self._parameters, strict=True)):
            state = saved["state"].get(places[name][1])
            if state and self._holders[index] in (None, self._mesh.data.rank):
                own = {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
                states[index] = scatter_state(self._placed.sharding_of(parameter), name, own, parameter)

        groups, origins, last = [], [], len(saved["param_groups"]) - 1
        for position, group in enumerate(self._optimizer.state_dict()["param_groups"]):
            origins.append(places[self._names[group["params"][0]]][0] if group["params"] else min(position, last))
            settings = saved["param_groups"][origins[-1]]
            groups.append({**group, **{key: value for key, value in settings.items() if key not in _LOCAL_KEYS}})
        same_dtypes = saved.pop("weight_dtypes", None) == self._dtypes
        self._optimizer.load_state_dict({**saved, "state": states, "param_groups": groups})
        for index, state in states.items() if same_dtypes else ():
            _undo_rounding(self._optimizer.state[self._parameters[index]], state)
        return origins


def _undo_rounding(loaded: Contents, saved: Contents) -> None:
    """Restore fp32 state for half-precision weights, which torch has cast to the weights' type."""
    for key, value in saved.items():
        if _is_per_element(value) and isinstance(loaded.get(key), torch.Tensor) and loaded[key].dtype != value.dtype:
            loaded[key] = value.to(loaded[key].device)


def _saved_places(saved: Contents, names: list[str]) -> dict[str, tuple[int, int]]:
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


def _is_per_element(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
