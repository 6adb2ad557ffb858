"""An optimizer on the mesh: which weights it trains, how they are sharded, and which rank holds their state."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from anychip.contracts import Backend, ModelParallel, Zero1
from anychip.errors import SettingError
from anychip.layout.mesh import Mesh
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placing import SUCCESSOR
from anychip.layout.together import require_agreement
from anychip.plan import Plan

_PLACED = "_anychip_placed"
_UNSHARDED = ModelParallel()
_NEED_FULL_WEIGHTS = ("Adafactor", "LBFGS", "Muon")


@dataclass(frozen=True, eq=False)
class PlacedOptimizer:
    optimizer: torch.optim.Optimizer
    mesh: Mesh
    zero_1: Zero1
    #: The models whose weights it trains, and the model that each weight belongs to.
    models: Sequence[PlacedModel]
    owners: Mapping[torch.Tensor, PlacedModel]

    def names(self) -> dict[torch.Tensor, str]:
        """Each parameter's name in its model, unless two models would give the same names."""
        if len(self.models) != 1:
            return {}
        return {parameter: name for name, parameter in self.models[0].model.named_parameters()}

    def sharding_of(self, parameter: torch.Tensor) -> ModelParallel:
        return self.owners[parameter].sharding if parameter in self.owners else _UNSHARDED


def optimized_weights(optimizer: torch.optim.Optimizer | None) -> list[torch.Tensor]:
    return [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]


def place_optimizer(
    optimizer: torch.optim.Optimizer, models: Iterable[PlacedModel], backend: Backend, mesh: Mesh, plan: Plan
) -> PlacedOptimizer:
    """Point the optimizer at the placed weights, choose its kernels, and shard its state. All ranks call this."""
    owners: dict[torch.Tensor, PlacedModel] = {}
    for placed in models:
        _follow_replaced_weights(optimizer, placed)
        owners.update(dict.fromkeys(placed.model.parameters(), placed))
    _choose_kernels(optimizer, backend, mesh, plan)
    settings = {
        f"the optimizer's {key} in group {number}": len(value) if key == "params" else repr(value)
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key == "params" or isinstance(value, int | float | tuple)
    }
    require_agreement(mesh.world, settings)
    trained = list(dict.fromkeys(owners[weight] for weight in optimized_weights(optimizer) if weight in owners))
    result = PlacedOptimizer(optimizer, mesh, mesh.new_zero_1() if mesh.new_zero_1 else Zero1(), trained, owners)
    result.zero_1.shard(optimizer, lambda weight: result.sharding_of(weight).local(weight))
    # Kept on the optimizer, since its state stays sharded for as long as it lives. Its pickles leave this out.
    vars(optimizer)[_PLACED] = result
    return result


def already_placed(optimizer: torch.optim.Optimizer, mesh: Mesh) -> PlacedOptimizer | None:
    placed: PlacedOptimizer | None = vars(optimizer).get(_PLACED)
    return placed if placed and placed.mesh is mesh else None


def _follow_replaced_weights(optimizer: torch.optim.Optimizer, placed: PlacedModel) -> None:
    names = {weight: name for name, weight in placed.model.named_parameters()}
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (new := getattr(old, SUCCESSOR, None)) in names:
                group["params"][index] = new
                if old in optimizer.state:
                    optimizer.state[new] = scatter_state(placed.sharding, names[new], optimizer.state.pop(old), new)


def _choose_kernels(optimizer: torch.optim.Optimizer, backend: Backend, mesh: Mesh, plan: Plan) -> None:
    if mesh.shards_models and (kind := type(optimizer).__name__) in _NEED_FULL_WEIGHTS:
        raise SettingError(
            f"{kind} needs full weight matrices, which tensor parallel and full sharding shard. "
            "Use an element-wise optimizer such as AdamW, or zero_1=True alone."
        )
    if mesh.tensor.size > 1:
        off, reason = ["fused", "foreach"], "its kernels cannot mix sharded and unsharded weights"
    elif not backend.capabilities.fused_optimizers:
        off, reason = ["fused"], f"the {backend.name} backend does not declare it"
    else:
        return
    for group in optimizer.param_groups:
        if group.get("fused"):
            plan.record("fused optimizer", False, reason)
        group.update({key: False for key in off if key in group})


def scatter_state(
    sharding: ModelParallel, name: str, state: Mapping[str, object], parameter: torch.Tensor
) -> dict[str, object]:
    """Shard a parameter's optimizer state as the parameter is sharded."""
    return {
        key: sharding.scatter(name, value, parameter) if isinstance(value, torch.Tensor) and value.ndim else value
        for key, value in state.items()
    }
