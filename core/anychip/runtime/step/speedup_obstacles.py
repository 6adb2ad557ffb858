"""Says what in a run rules out speed-ups before any is created or probed."""

import torch

from anychip.checks.model_slice import weight_count
from anychip.checks.objective import Objective
from anychip.checks.speedup_timing import FEWEST_BATCHES
from anychip.contracts import Backend, SpeedupOffer
from anychip.portable.blocks import own_blocks

#: With fewer weights than this a step is all overhead, so speed-ups are used only if they are asked for.
_FEWEST_WEIGHTS = 1_000_000
#: The modes and the backend of `torch.compile` that record CUDA graphs.
_RECORDING = ("reduce-overhead", "max-autotune", "cudagraphs")


def obstacle_to_all(objective: Objective, *, asked: bool) -> str | None:
    placed, mesh, options = objective.placed, objective.placed.mesh, objective.compile_options
    small = weight_count(placed.model) < _FEWEST_WEIGHTS
    precompiled = any(
        vars(each).get("_compiled_call_impl") or "_orig_mod" in each._modules for each in placed.model.modules()
    )
    compiles = options is not None
    records = options is not None and any(options.get(keyword) in _RECORDING for keyword in ("mode", "backend"))
    obstacles = {
        "the model is too small to gain; speedups=True uses them anyway": small and not asked,
        "pipeline parallel sends activations of a fixed shape between its stages": mesh.pipeline.size > 1,
        "context parallel divides the padded positions among the ranks": mesh.context.size > 1,
        "sequence parallel divides the padded positions among the ranks": mesh.sequence_parallel,
        "the model was compiled beforehand; they work with torch_compile=True": precompiled,
        "CUDA graphs would be recorded for every number of tokens; use torch_compile's default mode": records,
        "torch cannot compile tensor parallel for a changing number of tokens": compiles and mesh.tensor.size > 1,
        "the model is compiled, and has no blocks to compile apart": compiles and not own_blocks(placed.model),
        "this run only compiles": not placed.backend.capabilities.real_results,
    }
    return next((reason for reason, holds in obstacles.items() if holds), objective.speedup_obstacle)


def obstacle_to_offer(objective: Objective, offer: SpeedupOffer) -> str | None:
    if objective.placed.mesh.shards_models and not offer.suits_sharding:
        return "it does not suit a sharded model"
    if objective.compile_options is not None and not offer.suits_compiling:
        return "it does not suit a compiled model"
    return None


def obstacle_to_timing(backend: Backend, batches: float) -> str | None:
    """Say why speed-ups whose gain is not known cannot be timed in a run of about `batches`."""
    if torch.are_deterministic_algorithms_enabled():
        why = "a timing could make two deterministic runs differ"
    elif batches < FEWEST_BATCHES:
        why = "the run is too short to time them"
    else:
        return None
    return f"no gain has been measured on {backend.name}, and {why}; speedups=True uses them"
