"""Arranges the ranks as data parallel by tensor parallel, and chooses what shards models and optimizers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from anychip import discovery
from anychip.arguments.choices import Choices
from anychip.contracts import Collectives, Context, Groups, ModelParallel, Processes, ShardingContext, Zero1
from anychip.errors import SettingError
from anychip.portable.torch_collectives import SingleProcess


@dataclass(frozen=True, kw_only=True)
class Mesh(Groups):
    processes: Processes
    fully_shard: bool
    shard_group_size: int | None
    offloads_parameters: bool
    #: `None` where models, or optimizers, are not sharded.
    new_model_parallel: Callable[[], ModelParallel] | None
    new_zero_1: Callable[[], Zero1] | None

    @property
    def shards_models(self) -> bool:
        return self.new_model_parallel is not None


def build_mesh(context: Context, world: Collectives, choices: Choices) -> Mesh:
    groups, request = _arrange(context, world, choices), context.request
    sharding, ranks = ShardingContext(**vars(context), groups=groups), groups.data.size

    def record(name: str, effect: str) -> None:
        if name in choices:
            wanted = choices[name].value
            outcome = "" if not wanted else f"; {effect}" if ranks > 1 else "; one data-parallel rank holds it all"
            context.plan.record(name, wanted, f"chosen by {choices[name].source}{outcome}")

    shards = request.shard_group_size or ranks
    record("fully_shard", f"weights, gradients and optimizer state are in {shards} shards")
    record("shard_group_size", f"each of {ranks // shards} groups holds a copy of the model")
    if choice := choices.get("tensor_parallel_size"):
        context.plan.record("tensor_parallel_size", choice.value, f"chosen by {choice.source}")
    record("zero_1", "fully_shard covers it" if request.fully_shard else f"optimizer state is in {ranks} shards")
    offloads = request.offload == "parameters"
    shards_models = (request.fully_shard and ranks > 1) or groups.tensor.size > 1 or offloads
    shards_state = request.zero_1 and ranks > 1 and not request.fully_shard
    return Mesh(
        **vars(groups),
        processes=context.processes,
        fully_shard=request.fully_shard,
        shard_group_size=request.shard_group_size,
        offloads_parameters=offloads,
        new_model_parallel=partial(discovery.choose_model_parallel(sharding).create, sharding)
        if shards_models
        else None,
        new_zero_1=partial(discovery.choose_zero_1(sharding).create, sharding) if shards_state else None,
    )


def _arrange(context: Context, world: Collectives, choices: Choices) -> Groups:
    tensor_size = context.request.tensor_parallel_size
    if context.request.tensor_parallel_plan is not None and "tensor_parallel_size" not in choices:
        raise SettingError("tensor_parallel_plan is given without tensor_parallel_size. Give the size too.")
    data_size, left_over = divmod(world.size, tensor_size)
    if left_over:
        raise SettingError(
            f"{choices['tensor_parallel_size'].source} asks for tensor_parallel_size={tensor_size}, which does "
            f"not divide the {world.size} running: {world.size} % {tensor_size} = {left_over}. Start a multiple "
            f"of {tensor_size} processes, as with `torchrun --nproc-per-node {tensor_size}`."
        )
    if (wanted := choices.get("data_parallel_size")) and wanted.value != data_size:
        raise SettingError(
            f"{wanted.source} describes {wanted.value} x {tensor_size} = {wanted.value * tensor_size} processes, "
            f"but {world.size} are running. Change the one or the other."
        )
    if world.size == 1:
        context.plan.record("processes", 1, "no launcher, such as torchrun, started more")
    else:
        context.plan.record("processes", world.size, f"{data_size} data parallel x {tensor_size} tensor parallel")
    if tensor_size == 1:
        return Groups(world=world, data=world, tensor=SingleProcess())
    if data_size == 1:
        return Groups(world=world, data=SingleProcess(), tensor=world)
    ranks = range(world.size)
    return Groups(
        world=world,
        data=world.split([ranks[column::tensor_size] for column in range(tensor_size)]),
        tensor=world.split([ranks[start : start + tensor_size] for start in ranks[::tensor_size]]),
    )
