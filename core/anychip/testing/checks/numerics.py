"""One step on the device against the CPU, in each precision."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

from anychip.batching.tensors import Batch, to_device
from anychip.checks.objective import Objective
from anychip.checks.verification.comparison import Finding, compare
from anychip.checks.verification.preparation import REAL_LOSS
from anychip.checks.verification.tolerances import significant_bits
from anychip.errors import AnychipError
from anychip.runtime.runtime import Runtime, engine_of
from anychip.testing.checks import TOLERANCE, CheckJob, Skip, require
from anychip.testing.checks.tiny_models import FAMILIES, tiny_batch, tiny_model

#: A matrix product's relative error is below this in fp32, and above it in any shorter format.
_FP32_ERROR = 2e-5
_TINY_GRADIENT = 1e-10


def _compare(
    runtime: Runtime, family: str, batch: Batch = None, optimizer: Callable[..., torch.optim.Optimizer] | None = None
) -> Finding:
    engine = engine_of(runtime)
    placed = engine.place_model(model := tiny_model(family).train())
    objective = Objective(placed=placed, optimizer=optimizer(model.parameters()) if optimizer else None)
    if objective.optimizer:
        engine.place_optimizer(objective.optimizer, [placed])  # Which gives it any kernel on offer.
    with placed.running():
        return compare(objective, batch or tiny_batch(family), {REAL_LOSS: objective.loss})


def _require_passed(finding: Finding, what: str) -> None:
    require(finding.status == "passed", f"{what}: {finding.text}")


def _require_updated(finding: Finding, what: str) -> None:
    _require_passed(finding, what)
    require("update" in finding.errors, f"{what}: {finding.text}")


def _closest(findings: list[Finding], topic: str) -> str:
    return f"{max(finding.errors[topic][0] for finding in findings):.0e}"


@cache
def _in_fp32(backend: str | None) -> dict[str, Finding]:
    """Three checks read one comparison, each for its own stage."""
    runtime = CheckJob(backend, "", Path()).runtime()
    optimizers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "bert": torch.optim.AdamW,
        "llama": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    }
    return {family: _compare(runtime, family, optimizer=optimizers[family]) for family in FAMILIES}


def _product_errors(runtime: Runtime) -> tuple[float, float]:
    """The relative errors of a matrix product, and of a tiny gradient through it."""
    torch.manual_seed(0)
    layer, inputs, slopes = nn.Linear(256, 256, bias=False), torch.randn(64, 256), torch.randn(64, 256)
    product, gradient = inputs.double() @ layer.weight.detach().double().t(), slopes.double().t() @ inputs.double()
    engine_of(runtime).place_model(model := nn.Sequential(layer))  # A precision may replace the layer.
    with runtime.backend.exact(), runtime.autocast():
        output = model(runtime.backend.move(inputs))
    (output.float() * runtime.backend.move(slopes * _TINY_GRADIENT)).sum().backward()
    runtime.backend.end_step()
    found = torch.as_tensor(model.get_parameter("0.weight").grad).cpu().double() / _TINY_GRADIENT
    output = output.detach().cpu().double()
    return float((output - product).norm() / product.norm()), float((found - gradient).norm() / gradient.norm())


def fp32(job: CheckJob) -> str:
    runtime = job.runtime()
    error, _ = _product_errors(runtime)
    require(
        error < _FP32_ERROR,
        f"a matrix product is off by {error:.0e}, which is not fp32. If that is for speed, make exact() turn it off",
    )
    return f"a matrix product is within {error:.0e}"


def forward(job: CheckJob) -> str:
    for family, finding in _in_fp32(job.backend).items():
        if finding.stage in (None, "forward"):
            _require_passed(finding, family)
    return f"the losses of {' and '.join(FAMILIES)} agree with the CPU's"


def backward(job: CheckJob) -> str:
    findings = _in_fp32(job.backend)
    for family, finding in findings.items():
        if finding.stage == "backward":
            _require_passed(finding, family)
    return f"their gradients are within {_closest(list(findings.values()), 'fp32')}"


def optimizer(job: CheckJob) -> str:
    for family, finding in _in_fp32(job.backend).items():
        _require_updated(finding, family)
    return "AdamW and SGD make the CPU's update from the same gradients"


def fused_optimizer(job: CheckJob) -> str:
    _require_updated(_compare(job.runtime(), "bert", optimizer=partial(torch.optim.AdamW, fused=True)), "fused AdamW")
    return "fused AdamW makes the CPU's update"


def large_shapes(job: CheckJob) -> str:
    runtime, findings = job.runtime(), []
    for family, examples, tokens in (("bert", 300, 16), ("llama", 2, 512)):
        findings.append(_compare(runtime, family, tiny_batch(family, examples, tokens)))
        _require_passed(findings[-1], f"{family} on {examples} examples of {tokens} tokens")
    return f"with 300 examples, and with 512 tokens, gradients are within {_closest(findings, 'fp32')}"


def recomputation(job: CheckJob) -> str:
    engine, gradients = engine_of(job.runtime()), []
    backend = engine.backend
    for recomputes in (False, True):
        model = tiny_model("bert", dropout=0.2).train()
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        placed = engine.place_model(model)
        backend.seed(0)
        try:
            with placed.running():
                model(**to_device(tiny_batch("bert"), backend)).loss.backward()
        except AnychipError as refusal:
            raise Skip(f"it refuses this: {refusal}") from None
        backend.end_step()
        gradients.append(torch.cat([weight.grad.cpu().flatten() for weight in model.parameters()]))
    error = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    require(
        error < TOLERANCE,
        f"with activation checkpointing and dropout the gradients are off by {error:.0%}. torch repeats a device's "
        "draws only if its module has `_initialized = True` and a `device(index)` context",
    )
    return "activation checkpointing repeats dropout's draws"


def precision(job: CheckJob) -> str:
    # With `verify`, a converted model keeps its earlier modules for the CPU.
    name, runtime = job.case, job.runtime(precision=job.case, verify=True)
    chosen = engine_of(runtime).precision
    bits = significant_bits(chosen)
    error, tiny_error = _product_errors(runtime)
    require(error > _FP32_ERROR, f"a matrix product is as exact as in fp32, so autocast() does not compute in {name}")
    require(error < 2.0 ** (2 - bits), f"a matrix product is off by {error:.0e}, too much for {bits} significant bits")
    require(
        tiny_error < 0.5 or chosen.loss_scale is not None,
        f"gradients of {_TINY_GRADIENT:.0e} are lost, and it does not declare needs_loss_scaling",
    )
    findings = [_compare(runtime, family) for family in FAMILIES]
    for family, finding in zip(FAMILIES, findings, strict=True):
        _require_passed(finding, family)
    return f"it rounds as {bits} bits do, and gradients are within {_closest(findings, name)}"
