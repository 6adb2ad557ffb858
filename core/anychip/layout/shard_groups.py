"""Settles the size of the groups of ranks that each hold one fully sharded copy of a model."""

from dataclasses import replace

from anychip.arguments.choices import Choices
from anychip.contracts import Processes
from anychip.errors import SettingError


def with_shard_groups(asked: Choices, processes: Processes) -> Choices:
    """A group size implies `fully_shard`. It is kept only if there are several groups, each of several ranks."""
    choices = Choices(asked)
    tensor_size = choices["tensor_parallel_size"].value if "tensor_parallel_size" in choices else 1
    ranks = max(1, processes.size // tensor_size)
    group = choices.pop("shard_group_size", None)
    if group is None and (within_hosts := choices.get("shards_within_hosts")):
        group = replace(within_hosts, value=max(1, processes.local_size // tensor_size))
    if group is None:
        return choices
    if not (sharding := choices.setdefault("fully_shard", replace(group, value=True))).value:
        if group.from_environment and not sharding.from_environment:
            return choices
        raise SettingError(
            f"{group.source} asks for shard groups, but {sharding.source} turns fully_shard off. Remove one of them."
        )
    if ranks % group.value:
        raise SettingError(
            f"{group.source} asks for shard groups of {group.value}, which does not divide the {ranks} data-parallel "
            f"ranks. Start a multiple of {group.value * tensor_size} processes, or give another shard_group_size."
        )
    if 1 < group.value < ranks:
        choices["shard_group_size"] = group
    elif group.value < ranks:
        choices["fully_shard"] = replace(group, value=False)
    return choices
