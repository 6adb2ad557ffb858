"""The `backend_options` of the two backends, and the environment variables that Neuron's options set."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from anychip import AnychipError
from anychip.contracts import BackendContext

_READ_AT_START = {
    "logical_core_size": "NEURON_LOGICAL_NC_CONFIG",
    "stochastic_rounding": "NEURON_RT_STOCHASTIC_ROUNDING_EN",
}


@dataclass(frozen=True, kw_only=True)
class XlaOptions:
    #: Pad lengths and last batches to a few shapes. Turn it off if the batches already have one.
    pad_shapes: bool = True


@dataclass(frozen=True, kw_only=True)
class NeuronOptions(XlaOptions):
    #: Added to `NEURON_CC_FLAGS`.
    compiler_flags: str = ""
    #: Where compiled graphs are kept: a folder or, on the XLA stack, an s3:// address. By default the SDK decides.
    cache_dir: str | None = None
    #: Round at random, which lets weights that are held in bf16 learn from small updates.
    stochastic_rounding: bool = False
    #: Physical cores in each logical one. By default the SDK decides.
    logical_core_size: Literal[1, 2] | None = None


def configure(
    context: BackendContext, cache_variable: str, *, runtime_started: bool, default_flags: Sequence[str] = ()
) -> None:
    """Set what the compiler and the runtime read when they start, keeping what the user has set."""
    options: NeuronOptions = context.options
    flags = os.environ.get("NEURON_CC_FLAGS", "")
    if options.compiler_flags not in flags:
        flags += f" {options.compiler_flags}"
    for option, variable in _READ_AT_START.items():
        if value := int(getattr(options, option) or 0):
            if runtime_started and os.environ.get(variable) != str(value):
                raise AnychipError(
                    f"The backend option {option} comes too late: the Neuron runtime has started, as it does when "
                    f"transformers.TrainingArguments is built. Export {variable}={value}, or create the Runtime first."
                )
            os.environ[variable] = str(value)
    # Older compilers cast fp32 products to bf16 unasked. The core size must be the runtime's.
    core_size = [f"--logical-nc-config={size}"] if (size := os.environ.get("NEURON_LOGICAL_NC_CONFIG")) else []
    for flag in ("--auto-cast=none", *core_size, *default_flags):
        if flag.partition("=")[0] not in re.split(r"[=\s]", flags):
            flags += f" {flag}"
    os.environ["NEURON_CC_FLAGS"] = flags.strip()
    if options.cache_dir:
        os.environ[cache_variable] = options.cache_dir
    context.plan.record("compiler flags", flags.strip(), "NEURON_CC_FLAGS, backend_options and the defaults")
    context.plan.record("compile cache", os.environ.get(cache_variable, "the SDK's default"), cache_variable)
