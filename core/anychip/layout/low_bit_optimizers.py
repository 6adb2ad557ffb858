"""Refuses the optimizers of bitsandbytes and torchao for a sharded model."""

from torch.optim import Optimizer

from anychip.errors import SettingError

_OBSTACLES = {
    "bitsandbytes": "its kernels do not take sharded weights",
    "torchao": "its quantised state could not be saved from its shards",
}


def require_plain_optimizer(optimizer: Optimizer) -> None:
    for kind in type(optimizer).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in _OBSTACLES and (package == "bitsandbytes" or kind.__name__.endswith(("bit", "Fp8"))):
            raise SettingError(
                f"{package}'s {kind.__name__} cannot be used with fully_shard or tensor_parallel_size, since "
                f"{_OBSTACLES[package]}. Use optim='adamw_torch', whose state is sharded and which "
                "offload='optimizer' keeps on the host, or keep this optimizer and use zero_1=True alone."
            )
