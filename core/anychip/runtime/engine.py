"""Turns a request into the objects that run it. This is the last place where a hook is called."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.data import get_worker_info

from anychip import discovery
from anychip.arguments.choices import Choices
from anychip.arguments.keywords import to_request, with_environment
from anychip.batching.prepared_loader import CurrentBatch
from anychip.checks.objective import Objective
from anychip.checks.verification.verifier import Verifier
from anychip.contracts import Backend, Context, ModelParallel, Processes, Request
from anychip.contracts.groups import SingleProcess
from anychip.errors import AnychipError, BackendError, SettingError, describe
from anychip.layout.kernel_offers import KernelOffers
from anychip.layout.low_bit_optimizers import require_plain_optimizer
from anychip.layout.mesh import Mesh, build_mesh
from anychip.layout.mixed_precision import MixedPrecision
from anychip.layout.offloaded_state import settle_offload
from anychip.layout.placed_model import PlacedModel
from anychip.layout.placed_optimizer import PlacedOptimizer, already_placed, place_optimizer
from anychip.layout.placing import place, sharding_record
from anychip.layout.ranks import find_processes
from anychip.layout.shard_groups import with_full_sharding
from anychip.layout.together import require_agreement
from anychip.plan import Plan
from anychip.runtime.step.active_speedups import ActiveSpeedups, SpeedupOffers
from anychip.runtime.step.findings import Findings
from anychip.runtime.step.memory_limit import MemoryLimit
from anychip.runtime.step.skipped_steps import SkipWatch
from anychip.runtime.step.training_step import StepListener, TrainingStep
from anychip.runtime.step.update import Updater, weighted

_SHARED_SETTINGS = (
    "zero_1",
    "tensor_parallel_size",
    "tensor_parallel_plan",
    "fully_shard",
    "shard_group_size",
    "verify",
    "speedups",
    "master_weights",
    "offload",
    "async_save",
    "pipeline_parallel_size",
    "pipeline_micro_batches",
    "context_parallel_size",
    "sequence_parallel",
    "kv_size_multiplier",
    "shard_vocabulary",
)
_active: "Engine | None" = None


@dataclass(kw_only=True)
class Engine:
    """What a `Runtime` and a Trainer both run on."""

    #: What was asked for in code, and that together with the environment.
    explicit: Choices
    choices: Choices
    request: Request
    plan: Plan
    backend: Backend
    precision: MixedPrecision
    mesh: Mesh
    verifier: Verifier
    speedups: SpeedupOffers
    kernels: KernelOffers
    current: CurrentBatch = field(default_factory=CurrentBatch)
    #: The models of Trainers on this engine, which `Runtime.save` and `Runtime.load` take unprepared.
    trainer_models: WeakSet[nn.Module] = field(default_factory=WeakSet)

    def place_model(self, model: nn.Module) -> PlacedModel:
        """All ranks call this together."""
        is_checked = self.verifier.is_wanted or bool(self.speedups.offers)
        place(model, self.backend, self.mesh, self.precision, keep_reference=is_checked)
        self.precision.remember_state()
        placed = self.as_it_is(model)
        placed.attention = self.kernels.attention(model)
        return placed

    def as_it_is(self, model: nn.Module) -> PlacedModel:
        """Describe a model with the sharding that it has now, without moving it or communicating."""
        sharding = record.sharding if (record := sharding_record(model)) else ModelParallel()
        return PlacedModel(model, sharding, self.backend, self.mesh, self.precision, self.plan)

    def place_optimizer(self, optimizer: torch.optim.Optimizer, models: Sequence[PlacedModel]) -> PlacedOptimizer:
        """All ranks call this together."""
        if self.mesh.splits_weights:
            require_plain_optimizer(optimizer)
        # A plugin's kernel is for the device, and offloaded weights are updated on the host.
        kernels = replace(self.kernels, for_optimizers=()) if self.request.offload == "parameters" else self.kernels
        return place_optimizer(optimizer, models, self.backend, self.mesh, kernels, self.choices, self.plan)

    def placed_optimizer(self, optimizer: torch.optim.Optimizer, model: PlacedModel) -> PlacedOptimizer:
        """The optimizer as it was placed, or newly placed. All ranks call this together."""
        return already_placed(optimizer, self.mesh) or self.place_optimizer(optimizer, [model])

    def training_step(
        self,
        objective: Objective,
        optimizer: PlacedOptimizer,
        findings: Findings,
        watch: SkipWatch,
        plan: Plan,
        *,
        retries: bool,
        advice: str,
        listener: StepListener | None = None,
    ) -> TrainingStep:
        """With `retries`, a step that runs out of memory is redone. If it cannot be, the error gives `advice`."""
        watch.check_weights = optimizer.spoilt.stop_if_any
        return TrainingStep(
            objective=objective,
            findings=findings,
            limit=MemoryLimit(objective, findings.rows_that_fit, plan, retries=retries, advice=advice),
            speedups=ActiveSpeedups(self.speedups, objective, plan),
            updater=self.updater(optimizer),
            watch=watch,
            verifier=self.verifier,
            current=self.current,
            plan=plan,
            listener=listener or StepListener(),
        )

    def updater(self, optimizer: PlacedOptimizer) -> Updater:
        return Updater(optimizer, self.backend, self.precision)

    def backward(self, loss: torch.Tensor, weight: float, **keywords: object) -> None:
        """Add the gradients of the weighted and scaled loss."""
        if self.mesh.shards_models and hasattr(loss, "placements"):
            raise SettingError(
                "The loss reads a sharded weight outside the model's forward pass, and would see only this rank's "
                "shard. Use weight_decay for a penalty on weights, or zero_1=True, which does not shard them."
            )
        weighted(loss, weight * self.precision.scale, self.backend).backward(**keywords)


def active_backend() -> Backend:
    """The backend of the active `Runtime`; before there is one, the backend that would be chosen."""
    return _active.backend if _active else _open_backend(with_environment(Choices()), find_processes(), Plan())


def active_engine() -> Engine:
    """The engine that was last started or given to a Trainer; before there is one, a new one with the defaults."""
    if _active is None and get_worker_info() is not None and find_processes().size > 1:
        raise SettingError(
            "A spawned loader worker is no rank, so it has no runtime. Ask active_runtime() in the main process, "
            "and give the data set or the collator what it needs."
        )
    return _active or start_engine(Choices())


def make_active(engine: Engine) -> None:
    global _active
    _active = engine


def start_engine(explicit: Choices) -> Engine:
    """Open the backend, join the other ranks, and create the chosen precision and layout."""
    choices, processes, plan = with_environment(explicit), find_processes(), Plan()
    layout = with_full_sharding(choices, processes)
    backend = _open_backend(choices, processes, plan)
    request = to_request(settle_offload(backend, layout, plan))
    options = discovery.build_plugin_options(request.plugin_options)
    context = Context(backend=backend, request=request, processes=processes, plan=plan, plugin_options=options)
    kernels = KernelOffers.collect(context)
    offer = discovery.choose_precision(context, _source(choices, "precision"))
    world = discovery.choose_collectives(context).create(context) if processes.size > 1 else SingleProcess()
    _activate(backend)
    plan.record("device", str(backend.device), f"the {backend.name} backend's device for this process")
    if not backend.capabilities.real_results:
        plan.record("results", "none", "this run only compiles, so it saves and reports nothing")
    shared = {name: getattr(request, name) for name in _SHARED_SETTINGS}
    require_agreement(world, {"backend": backend.name, "precision": offer.name, "the kernels": kernels.names, **shared})
    try:
        precision = MixedPrecision(offer.name, offer.create(context))
    except AnychipError:
        raise
    except Exception as error:
        raise BackendError(
            f"The plugin that offers {offer.name!r} failed to set it up ({describe(error)}). Use another precision."
        ) from error
    engine = Engine(
        explicit=explicit,
        choices=choices,
        request=request,
        plan=plan,
        backend=backend,
        precision=precision,
        mesh=build_mesh(context, world, layout),
        verifier=Verifier(backend, request.verify, _source(choices, "verify"), kernels.to_verify),
        kernels=kernels,
        speedups=SpeedupOffers(discovery.choose_speedups(context, _source(choices, "speedups")), context),
    )
    if precision.loss_scale:
        plan.record("loss scaling", "dynamic", f"small gradients underflow in {offer.name}")
    engine.verifier.announce(plan)
    make_active(engine)
    return engine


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
