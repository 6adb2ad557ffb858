"""The interfaces that a plugin implements, and the objects that it receives. Importing this loads no torch.

Contracts grow without breaking plugins: a factory takes one context object, data classes are built by keyword,
and a new field or method always has a default.
"""

from anychip.contracts.backend import API_VERSION, Availability, Backend, BackendSpec, Capabilities, DeviceMemory
from anychip.contracts.collectives import Collectives, DataParallel, Reduction
from anychip.contracts.context import (
    AttentionContext,
    BackendContext,
    Context,
    OptimizerContext,
    ShardingContext,
    SpeedupContext,
)
from anychip.contracts.groups import Groups
from anychip.contracts.kernels import AttentionCall, AttentionKernel, OptimizerKernel, PackedAttentionCall, WeightUpdate
from anychip.contracts.machines import MachineSpec
from anychip.contracts.offers import (
    AttentionOffer,
    CollectivesOffer,
    ModelParallelOffer,
    OptimizerOffer,
    PrecisionOffer,
    SpeedupOffer,
    Support,
    Zero1Offer,
)
from anychip.contracts.pipeline import Pipeline, PipelinePass
from anychip.contracts.precision import Precision
from anychip.contracts.request import ArgumentSpec, DataParallelOptions, OptionsSpec, Processes, Request
from anychip.contracts.sharding import ModelParallel, Zero1
from anychip.contracts.speedup import Pass, Speedup

__all__ = [
    "API_VERSION",
    "ArgumentSpec",
    "AttentionCall",
    "AttentionContext",
    "AttentionKernel",
    "AttentionOffer",
    "Availability",
    "Backend",
    "BackendContext",
    "BackendSpec",
    "Capabilities",
    "Collectives",
    "CollectivesOffer",
    "Context",
    "DataParallel",
    "DataParallelOptions",
    "DeviceMemory",
    "Groups",
    "MachineSpec",
    "ModelParallel",
    "ModelParallelOffer",
    "OptimizerContext",
    "OptimizerKernel",
    "OptimizerOffer",
    "OptionsSpec",
    "PackedAttentionCall",
    "Pass",
    "Pipeline",
    "PipelinePass",
    "Precision",
    "PrecisionOffer",
    "Processes",
    "Reduction",
    "Request",
    "ShardingContext",
    "Speedup",
    "SpeedupContext",
    "SpeedupOffer",
    "Support",
    "WeightUpdate",
    "Zero1",
    "Zero1Offer",
]
