"""One step on the device against the CPU, in each precision."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from anychip.batching import to_device
from anychip.checks.verification import MODEL_LOSSES, Finding, compare, significant_bits
from anychip.contracts import ModelParallel
from anychip.errors import AnychipError
from anychip.runtime.runtime import Runtime, parts_of
from anychip.runtime.verifying import subject_for
from anychip.testing.checks import TOLERANCE, Job, Skip, require
from anychip.testing.checks.tiny_models import FAMILIES, tiny_batch, tiny_model

#: A matrix product's relative error is below this in fp32, and above it in any shorter format.
_FP32_ERROR = 2e-5
_TINY_GRADIENT = 1e-10


def _compare(runtime: Runtime, family: str, batch: Any = None, optimizer: Any = None) -> Finding:
    model, backend = tiny_model(family), runtime.backend
    backend.place(model)
    losses = {"the loss": MODEL_LOSSES["the model's own loss"]}
    updates = optimizer(model.parameters()) if optimizer else None
    with backend.running(model):
        return compare(
            subject_for(parts_of(runtime), model, ModelParallel(), batch or tiny_batch(family), updates, losses)
        )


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
    runtime = Job(backend, "", Path()).runtime()
    optimizers = {"bert": torch.optim.AdamW, "llama": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)}
    return {family: _compare(runtime, family, optimizer=optimizers[family]) for family in FAMILIES}


def _product_errors(runtime: Runtime) -> tuple[float, float]:
    """The relative errors of a matrix product, and of a tiny gradient through it."""
    torch.manual_seed(0)
    layer, inputs, slopes = nn.Linear(256, 256, bias=False), torch.randn(64, 256), torch.randn(64, 256)
    product, gradient = inputs.double() @ layer.weight.detach().double().t(), slopes.double().t() @ inputs.double()
    runtime.backend.place(layer)
    with runtime.backend.exact(), runtime.autocast():
        output = layer(runtime.backend.move(inputs))
    (output.float() * runtime.backend.move(slopes * _TINY_GRADIENT)).sum().backward()
    runtime.backend.end_step()
    found = torch.as_tensor(layer.weight.grad).cpu().double() / _TINY_GRADIENT
    output = output.detach().cpu().double()
    return float((output - product).norm() / product.norm()), float((found - gradient).norm() / gradient.norm())


def fp32(job: Job) -> str:
    runtime = job.runtime()
    error, _ = _product_errors(runtime)
    require(
        error < _FP32_ERROR,
        f"a matrix product is off by {error:.0e}, which is not fp32. If that is for speed, make exact() turn it off",
    )
    return f"a matrix product is within {error:.0e}"


def forward(job: Job) -> str:
    for family, finding in _in_fp32(job.backend).items():
        if finding.stage in (None, "forward"):
            _require_passed(finding, family)
    return f"the losses of {' and '.join(FAMILIES)} agree with the CPU's"


def backward(job: Job) -> str:
    findings = _in_fp32(job.backend)
    for family, finding in findings.items():
        if finding.stage == "backward":
            _require_passed(finding, family)
    return f"their gradients are within {_closest(list(findings.values()), 'fp32')}"


def optimizer(job: Job) -> str:
    for family, finding in _in_fp32(job.backend).items():
        _require_updated(finding, family)
    return "AdamW and SGD make the CPU's update from the same gradients"


def fused_optimizer(job: Job) -> str:
    _require_updated(_compare(job.runtime(), "bert", optimizer=partial(torch.optim.AdamW, fused=True)), "fused AdamW")
    return "fused AdamW makes the CPU's update"


def large_shapes(job: Job) -> str:
    runtime, findings = job.runtime(), []
    for family, rows, tokens in (("bert", 300, 16), ("llama", 2, 512)):
        findings.append(_compare(runtime, family, tiny_batch(family, rows, tokens)))
        _require_passed(findings[-1], f"{family} on {rows} rows of {tokens} tokens")
    return f"with 300 rows, and with 512 tokens, gradients are within {_closest(findings, 'fp32')}"


def recomputation(job: Job) -> str:
    backend, gradients = job.runtime().backend, []
    for recomputes in (False, True):
        model = tiny_model("bert", dropout=0.2).train()
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        backend.place(model)
        backend.seed(0)
        try:
            with backend.running(model):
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


def precision(job: Job) -> str:
    name, runtime = job.case, job.runtime(precision=job.case)
    chosen = parts_of(runtime).precision
    bits = significant_bits(name, chosen)
    error, tiny_error = _product_errors(runtime)
    require(error > _FP32_ERROR, f"a matrix product is as exact as in fp32, so autocast() does not compute in {name}")
    require(error < 2.0 ** (2 - bits), f"a matrix product is off by {error:.0e}, too much for {bits} significant bits")
    require(
        tiny_error < 0.5 or chosen.needs_loss_scaling,
        f"gradients of {_TINY_GRADIENT:.0e} are lost, and it does not declare needs_loss_scaling",
    )
    findings = [_compare(runtime, family) for family in FAMILIES]
    for family, finding in zip(FAMILIES, findings, strict=True):
        _require_passed(finding, family)
    return f"it rounds as {bits} bits do, and gradients are within {_closest(findings, name)}"
