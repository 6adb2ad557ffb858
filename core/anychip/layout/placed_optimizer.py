"""An optimizer on the mesh: which weights it trains, how they are sharded, and which rank holds their state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from anychip.arguments.choices import Choices
from anychip.attributes import replaced
from anychip.contracts import Backend, ModelParallel, OptimizerKernel, Zero1
from anychip.errors import SettingError, warn
from anychip.layout.kernel_offers import KernelOffers
from anychip.layout.kernel_step import step_with_kernel
from anychip.layout.masked_step import undone_unless
from anychip.layout.master_weights import MasterWeights, choose_master_dtypes
from anychip.layout.mesh import Mesh
from anychip.layout.mixed_precision import HALF_PRECISION
from anychip.layout.offloaded_state import OffloadedState, offload_state
from anychip.layout.optimizer_kinds import has_usual_state, optimized_weights, why_not_zero_1
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placing import SUCCESSOR
from anychip.layout.rounding_watch import RoundingWatch, compensates_for_rounding
from anychip.layout.spoilt_weights import SpoiltWeights
from anychip.layout.together import require_agreement
from anychip.plan import Plan
from anychip.portable.per_element import is_per_element
from anychip.portable.step_hooks import hooks_outside

_PLACED = "_anychip_placed"
_UNSHARDED = ModelParallel()
_NEED_FULL_WEIGHTS = ("Adafactor", "LBFGS", "Muon")


@dataclass(frozen=True, eq=False, kw_only=True)
class PlacedOptimizer:
    optimizer: torch.optim.Optimizer
    mesh: Mesh
    zero_1: Zero1
    #: The models whose weights it trains, and the model that each weight belongs to.
    models: Sequence[PlacedModel]
    owners: Mapping[torch.Tensor, PlacedModel]
    #: The weights that it had when it was placed. Any others were added during the run.
    first_weights: frozenset[torch.Tensor]
    #: If not, only the optimizer itself knows what its state dict holds.
    has_usual_state: bool
    masters: MasterWeights
    rounding: RoundingWatch
    spoilt: SpoiltWeights
    kernel: OptimizerKernel | None
    offloaded: OffloadedState | None
    #: The weights that the optimizer has stepped on this rank, which may have left no state.
    stepped: set[torch.Tensor] = field(default_factory=set)
    #: What is left to do of loading a checkpoint.
    still_to_load: list[Callable[[], None]] = field(default_factory=list)

    @property
    def can_mask_a_step(self) -> bool:
        """Whether all state is in sight. An optimizer, or a ZeRO-1 that names no holders, may keep some to itself."""
        holders = map(self.zero_1.holder, self.first_weights)
        return self.has_usual_state and (type(self.zero_1) is Zero1 or any(each is not None for each in holders))

    def step(self, only_if: torch.Tensor | None = None) -> None:
        """Update the weights from their finished gradients. The device undoes that unless `only_if`. All ranks call."""
        optimizer = self.optimizer
        with self.rounding.around_update():
            if only_if is None and self.kernel is None and self.offloaded is None and not self.masters.covered():
                self.zero_1.step(optimizer)
                return
            # ZeRO-1 calls `step` for this rank's weights or slices alone, so only those are copied and masked.
            sliced = {
                place: each for place, each in enumerate(optimized_weights(optimizer)) if self.zero_1.reduces(each)
            }
            step = partial(self._step_own_weights, optimizer.step, only_if, sliced)
            if self.offloaded:
                step = partial(self.offloaded.step_in_buckets, step)
            with hooks_outside(optimizer), replaced(optimizer, step=step):
                self.zero_1.step(optimizer)

    def _step_own_weights(
        self, own_step: Callable[[], object], only_if: torch.Tensor | None, sliced: Mapping[int, torch.Tensor]
    ) -> None:
        """`sliced` has the weights whose places in the optimizer their slices may have taken, by place."""
        optimizer, masters, held = self.optimizer, self.masters, optimized_weights(self.optimizer)
        updated = {each: sliced.get(place, each) for place, each in enumerate(held) if each.grad is not None}
        first = {each for each, weight in updated.items() if not (weight in self.stepped or optimizer.state.get(each))}
        with (
            nullcontext() if only_if is None else undone_unless(only_if, optimizer),
            masters.standing_in(updated) as weight_of,
        ):
            if self.kernel is None:
                own_step()
            else:
                step_with_kernel(
                    self.kernel,
                    optimizer,
                    own_step,
                    is_first_step=lambda tensor: weight_of.get(tensor, tensor) in first,
                    local=lambda owner, tensor: masters.local(weight_of.get(owner, owner), tensor),
                )
        self.stepped.update(updated.values())

    def finish_loading(self) -> None:
        while self.still_to_load:
            self.still_to_load.pop()()

    def names(self) -> dict[torch.Tensor, str]:
        """Each parameter's name in its model, unless two models would give the same names."""
        if len(self.models) != 1:
            return {}
        return {parameter: name for name, parameter in self.models[0].model.named_parameters()}

    def stages_of(self) -> dict[torch.Tensor, Sequence[int]]:
        """The stages that hold each weight of a pipelined model. Any other weight is on all."""
        return {
            weight: pipeline.stages_of(name)
            for placed in self.models
            if (pipeline := placed.pipeline)
            for name, weight in placed.model.named_parameters()
        }

    def sharding_of(self, parameter: torch.Tensor) -> ModelParallel:
        owner = self.owners.get(parameter)
        return _UNSHARDED if owner is None else owner.sharding


def place_optimizer(
    optimizer: torch.optim.Optimizer,
    models: Iterable[PlacedModel],
    backend: Backend,
    mesh: Mesh,
    kernels: KernelOffers,
    choices: Choices,
    plan: Plan,
) -> PlacedOptimizer:
    """Point the optimizer at the placed weights, choose its kernels, and shard its state. All ranks call this."""
    _require_same_slices(optimizer, mesh)
    owners: dict[torch.Tensor, PlacedModel] = {}
    for placed in models:
        follow_replaced_weights(optimizer, placed)
        owners.update(dict.fromkeys(placed.model.parameters(), placed))
    is_usual = has_usual_state(optimizer)
    if mesh.splits_weights:
        _require_shardable(type(optimizer).__name__, is_usual)
    if mesh.pipeline.size > 1 and (reason := mesh.world.broadcast_object(why_not_zero_1(optimizer))):
        raise SettingError(
            f"Each stage of a pipeline updates only its own weights, which {type(optimizer).__name__} cannot do, since "
            f"{reason}. Use an optimizer such as AdamW or Adafactor, or drop pipeline_parallel_size."
        )
    _unfuse_where_needed(optimizer, backend, mesh, plan)
    settings = {
        f"the optimizer's {key} in group {number}": len(value) if key == "params" else repr(value)
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key == "params" or isinstance(value, int | float | tuple)
    }
    require_agreement(mesh.world, settings)
    weights, zero_1 = optimized_weights(optimizer), _choose_zero_1(optimizer, mesh, plan)
    trained = list(dict.fromkeys(owners[weight] for weight in weights if weight in owners))
    is_automatic = "master_weights" not in choices or choices["master_weights"].value == "auto"
    masters = MasterWeights(
        optimizer,
        local=lambda weight, tensor: result.sharding_of(weight).local(tensor),
        dtypes=choose_master_dtypes(optimizer, choices, plan),
        keeps_loaded=is_automatic,
        plan=plan,
    )
    masters.continue_from(getattr(optimizer, "state", {}))
    may_round = any(weight.dtype in HALF_PRECISION for weight in weights) and not compensates_for_rounding(optimizer)
    is_due = is_automatic and may_round and backend.capabilities.real_results
    result = PlacedOptimizer(
        optimizer=optimizer,
        mesh=mesh,
        zero_1=zero_1,
        models=trained,
        owners=owners,
        first_weights=frozenset(weights),
        has_usual_state=is_usual,
        masters=masters,
        rounding=RoundingWatch(masters, backend, mesh.world, plan, is_due),
        spoilt=SpoiltWeights(trained),
        kernel=kernels.optimizer(optimizer),
        offloaded=offload_state(optimizer, masters.local, backend, choices),
    )
    # All models on a mesh are sharded in one way.
    zero_1.shard(optimizer, (trained[0].sharding if trained else _UNSHARDED).local)
    if result.offloaded:  # Some optimizers make their state when they are built.
        for weight in weights:
            result.offloaded.to_host(weight)
    # Kept on the optimizer, since its state stays sharded for as long as it lives. Its pickles leave this out.
    vars(optimizer)[_PLACED] = result
    return result


def already_placed(optimizer: torch.optim.Optimizer, mesh: Mesh) -> PlacedOptimizer | None:
    placed: PlacedOptimizer | None = vars(optimizer).get(_PLACED)
    return placed if placed and placed.mesh is mesh else None


def follow_replaced_weights(optimizer: torch.optim.Optimizer, placed: PlacedModel) -> None:
    names = {weight: name for name, weight in placed.model.named_parameters()}
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (new := getattr(old, SUCCESSOR, None)) in names:
                group["params"][index] = new
                if old in optimizer.state:
                    optimizer.state[new] = scatter_state(placed.sharding, names[new], optimizer.state.pop(old), new)


def _choose_zero_1(optimizer: torch.optim.Optimizer, mesh: Mesh, plan: Plan) -> Zero1:
    if mesh.new_zero_1 is None:
        return Zero1()
    if (reason := mesh.world.broadcast_object(why_not_zero_1(optimizer))) is None:
        return mesh.new_zero_1()
    kind = type(optimizer).__name__
    plan.record("zero_1", False, f"not for {kind}: {reason}")
    warn(f"zero_1 is not used for {kind}, since {reason}. The result is the same, but every rank holds all its state.")
    return Zero1()


def _require_same_slices(optimizer: torch.optim.Optimizer, mesh: Mesh) -> None:
    """Refuse an optimizer whose state is sliced for another layout."""
    earlier: PlacedOptimizer | None = vars(optimizer).get(_PLACED)
    if earlier is None or (mesh.new_zero_1 and mesh.replicas.size == earlier.mesh.replicas.size):
        return
    if any(earlier.zero_1.reduces(weight) and optimizer.state.get(weight) for weight in optimized_weights(optimizer)):
        raise SettingError(
            "This optimizer's state is sliced for zero_1=True in another layout. Make a new optimizer, and load a "
            "checkpoint into it to keep the state."
        )


def _require_shardable(kind: str, is_usual: bool) -> None:
    if not is_usual:
        raise SettingError(
            f"The state_dict of {kind} does not say which state belongs to which weight, so its shards could not be "
            "saved. Use one optimizer with several parameter groups, or drop fully_shard and tensor_parallel_size."
        )
    if kind in _NEED_FULL_WEIGHTS:
        raise SettingError(
            f"{kind} needs full weight matrices, which tensor parallel and full sharding shard. "
            "Use an element-wise optimizer such as AdamW, or zero_1=True alone."
        )


def _unfuse_where_needed(optimizer: torch.optim.Optimizer, backend: Backend, mesh: Mesh, plan: Plan) -> None:
    if mesh.tensor.size > 1:
        off, reason = ["fused", "foreach"], "its kernels cannot mix sharded and unsharded weights"
    elif not backend.capabilities.fused_optimizers:
        off, reason = ["fused"], f"the {backend.name} backend does not declare it"
    else:
        return
    # A group that is added later starts from the defaults.
    for group in (*optimizer.param_groups, getattr(optimizer, "defaults", {})):
        if group.get("fused"):
            plan.record("fused optimizer", False, reason)
        group.update({key: False for key in off if key in group})


def scatter_state(
    sharding: ModelParallel, name: str, state: Mapping[str, object], parameter: torch.Tensor
) -> dict[str, object]:
    """Shard a parameter's optimizer state as the parameter is sharded."""
    return {
        key: sharding.scatter(name, value, parameter) if is_per_element(value) else value
        for key, value in state.items()
    }
