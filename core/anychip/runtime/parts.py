"""Turns a request into working parts. This is the last place where a hook is called."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from anychip import discovery
from anychip.arguments.choices import Choices
from anychip.arguments.keywords import to_request, with_environment
from anychip.batching import Share, SharedLoader, map_tensors
from anychip.batching.tensors import warn_of_float64
from anychip.contracts import (
    Backend,
    Collectives,
    Context,
    Groups,
    ModelParallel,
    Precision,
    Processes,
    Request,
    ShardingContext,
    SpeedupOffer,
    Zero1,
)
from anychip.errors import AnychipError, BackendError, SettingError, describe
from anychip.plan import Plan
from anychip.portable.torch_collectives import SingleProcess
from anychip.runtime.loss_scale import LossScale
from anychip.runtime.processes import find_processes, require_agreement

_newest_backend: Backend | None = None


@dataclass(kw_only=True)
class Parts:
    """The private side of a `Runtime`, which the Trainer works with too."""

    #: What was asked for in code, and that together with the environment.
    explicit: Choices
    choices: Choices
    request: Request
    processes: Processes
    plan: Plan
    backend: Backend
    precision_name: str
    precision: Precision
    loss_scale: LossScale | None
    groups: Groups
    #: `None` where the model, or the optimizer, stays whole.
    new_model_parallel: Callable[[], ModelParallel] | None
    new_zero_1: Callable[[], Zero1] | None
    speedups: list[SpeedupOffer]
    share: Share = field(default_factory=Share)
    _full_precision: bool = False

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext() if self._full_precision else self.precision.autocast()

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        before, self._full_precision = self._full_precision, True
        try:
            with self.backend.exact():
                yield
        finally:
            self._full_precision = before

    def backward(self, loss: torch.Tensor, weight: float, **keywords: Any) -> None:
        if self.new_model_parallel and hasattr(loss, "placements"):
            raise SettingError(
                "The loss reads a sharded weight outside the model's forward pass, and would see only this process's "
                "part. Use weight_decay for a penalty on weights, or zero_1=True, which keeps them whole."
            )
        if self.loss_scale and not self._full_precision:
            weight *= self.loss_scale.scale
        self.weighted(loss, weight).backward(**keywords)

    def weighted(self, loss: torch.Tensor, weight: float) -> torch.Tensor:
        if self.backend.capabilities.lazy:  # As data, a new weight does not make a new graph.
            return loss * self.backend.move(torch.tensor([weight]))[0]
        return loss if weight == 1 else loss * weight

    def place(self, model: torch.nn.Module) -> None:
        if not hasattr(model, "hf_device_map"):  # Such a model has placed itself.
            self.narrow(model)
            self.backend.place(model)

    def narrow(self, model: torch.nn.Module) -> None:
        """Cast what the device cannot hold."""
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.dtype is torch.float64 and not self.backend.capabilities.float64:
                warn_of_float64(name, self.backend)
                tensor.data = tensor.data.float()

    def share_loader(self, loader: Any, **how: Any) -> SharedLoader:
        if isinstance(loader, SharedLoader):
            return loader
        return SharedLoader(loader, self.backend, self.groups, self.share, **how)

    def gather_rows(self, data: Any) -> Any:
        def gather(tensor: torch.Tensor) -> torch.Tensor:
            rows = torch.atleast_1d(tensor)
            return self.groups.data.all_gather(rows[:0] if self.share.spare else rows)

        return map_tensors(gather, data)


def active_backend() -> Backend:
    """The backend of the newest `Runtime`; before there is one, the backend that would be chosen."""
    return _newest_backend or _open_backend(with_environment(Choices()), find_processes(), Plan())


def assemble(explicit: Choices) -> Parts:
    global _newest_backend
    choices = with_environment(explicit)
    request, processes, plan = to_request(choices), find_processes(), Plan()
    backend = _open_backend(choices, processes, plan)
    context = Context(backend=backend, request=request, processes=processes, plan=plan)
    offer = discovery.choose_precision(context, _source(choices, "precision"))
    world = discovery.choose_collectives(context).create(context) if processes.size > 1 else SingleProcess()
    _activate(backend)
    plan.record("device", str(backend.device), f"the {backend.name} backend's device for this process")
    if not backend.capabilities.real_results:
        plan.record("results", "none", "this run only compiles, so it saves and reports nothing")
    layout = ("zero_1", "tensor_parallel_size", "tensor_parallel_plan", "fully_shard", "verify", "speedups")
    require_agreement(
        world,
        {
            "backend": backend.name,
            "precision": offer.name,
            **{name: getattr(request, name) for name in layout},
        },
    )
    sharding = ShardingContext(**vars(context), groups=_arrange(world, request, choices, plan))
    try:
        precision = offer.create(context)
    except Exception as error:
        raise BackendError(
            f"The plugin that offers {offer.name!r} failed to set it up ({describe(error)}). Use another precision."
        ) from error
    parts = Parts(
        explicit=explicit,
        choices=choices,
        request=request,
        processes=processes,
        plan=plan,
        backend=backend,
        precision_name=offer.name,
        precision=precision,
        loss_scale=LossScale() if precision.needs_loss_scaling else None,
        groups=sharding.groups,
        new_model_parallel=_model_parallel(sharding, choices),
        new_zero_1=_zero_1(sharding, choices),
        speedups=discovery.choose_speedups(context, _source(choices, "speedups")),
    )
    if precision.needs_loss_scaling:
        plan.record("loss scaling", "dynamic", f"small gradients underflow in {offer.name}")
    _newest_backend = backend
    return parts


def _activate(backend: Backend) -> None:
    try:
        backend.activate()
    except AnychipError:
        raise
    except Exception as error:
        raise BackendError(
            f"The {backend.name!r} backend failed to take its device ({describe(error)}). Repair it, or choose "
            "another with ANYCHIP_BACKEND."
        ) from error


def _source(choices: Choices, name: str) -> str | None:
    return choices[name].source if name in choices else None


def _open_backend(choices: Choices, processes: Processes, plan: Plan) -> Backend:
    request = to_request(choices)
    asked_by = _source(choices, "device_type" if request.backend in (None, "auto") else "backend")
    return discovery.open_backend(request, asked_by, processes, plan)


def _arrange(world: Collectives, request: Request, choices: Choices, plan: Plan) -> Groups:
    tensor_size = request.tensor_parallel_size
    if request.tensor_parallel_plan is not None and "tensor_parallel_size" not in choices:
        raise SettingError("tensor_parallel_plan is given without tensor_parallel_size. Give the size too.")
    data_size, left_over = divmod(world.size, tensor_size)
    if left_over:
        raise SettingError(
            f"{_source(choices, 'tensor_parallel_size')} asks for tensor_parallel_size={tensor_size}, which does "
            f"not divide the {world.size} running: {world.size} % {tensor_size} = {left_over}. Start a multiple "
            f"of {tensor_size} processes, as with `torchrun --nproc-per-node {tensor_size}`."
        )
    if (wanted := choices.get("data_parallel_size")) and wanted.value != data_size:
        raise SettingError(
            f"{wanted.source} describes {wanted.value} x {tensor_size} = {wanted.value * tensor_size} processes, "
            f"but {world.size} are running. Change the one or the other."
        )
    if world.size == 1:
        plan.record("processes", 1, "no launcher, such as torchrun, started more")
    else:
        plan.record("processes", world.size, f"{data_size} data parallel x {tensor_size} tensor parallel")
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


def _record_sharding(name: str, context: ShardingContext, choices: Choices, effect: str) -> bool:
    """Say in the plan what becomes of a setting that shards over the data-parallel processes."""
    wanted, size = getattr(context.request, name), context.groups.data.size
    if name in choices:
        outcome = "" if not wanted else f"; {effect}" if size > 1 else "; one data-parallel process holds it all"
        context.plan.record(name, wanted, f"chosen by {choices[name].source}{outcome}")
    return bool(wanted) and size > 1


def _model_parallel(context: ShardingContext, choices: Choices) -> Callable[[], ModelParallel] | None:
    effect = f"weights, gradients and optimizer state are cut in {context.groups.data.size}"
    fully_sharded = _record_sharding("fully_shard", context, choices, effect)
    if choice := choices.get("tensor_parallel_size"):
        context.plan.record("tensor_parallel_size", choice.value, f"chosen by {choice.source}")
    if fully_sharded or context.groups.tensor.size > 1:
        return partial(discovery.choose_model_parallel(context).create, context)
    return None


def _zero_1(context: ShardingContext, choices: Choices) -> Callable[[], Zero1] | None:
    covered = context.request.fully_shard
    effect = "fully_shard covers it" if covered else f"optimizer state is cut in {context.groups.data.size}"
    if _record_sharding("zero_1", context, choices, effect) and not covered:
        return partial(discovery.choose_zero_1(context).create, context)
    return None
