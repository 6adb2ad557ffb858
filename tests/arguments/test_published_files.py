"""Files with the keys of those that well-known projects publish train as they are."""

import json
import os
from pathlib import Path

import pytest
import yaml
from accelerate.commands import launch
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from transformers.integrations import is_deepspeed_zero3_enabled

from anychip import Runtime
from anychip.arguments import launcher
from anychip.runtime.runtime import engine_of
from support.tasks import CLASSIFY
from support.trainers import build, extended, logged


def auto(*keys):
    return dict.fromkeys(keys, "auto")


def schedule(kind, *more):
    return {"scheduler": {"type": kind, "params": auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", *more)}}


def zero(stage, *offloaded, **more):
    tuning = {"overlap_comm": True, "contiguous_gradients": True, "sub_group_size": 1e9, "reduce_bucket_size": "auto"}
    of_stage_3 = {"stage3_max_live_parameters": 1e9, "stage3_gather_16bit_weights_on_model_save": True}
    offloads = {f"offload_{what}": {"device": "cpu", "pin_memory": True} for what in offloaded}
    return {"zero_optimization": {"stage": stage, **tuning, **(of_stage_3 if stage == 3 else {}), **offloads, **more}}


SIZES = auto("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
SCALING = {"loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2, "min_loss_scale": 1}
FP16, BF16 = {"fp16": {"enabled": "auto", **SCALING}}, {"bf16": auto("enabled")}
ADAMW = {"optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")}}
LOGGING = {"steps_per_print": 1e5, "wall_clock_breakdown": False}
UNTESTED = {"zero_allow_untested_optimizer": True}
BOTH = zero(3, "param", "optimizer")
ON_THE_HOST = {"fully_shard": True, "offload": "parameters"}

DEEPSPEED = {
    "transformers and LLaVA": (SIZES | FP16 | ADAMW | schedule("WarmupLR") | BOTH | LOGGING, ON_THE_HOST),
    "Alpaca": (SIZES | BF16 | ADAMW | schedule("WarmupDecayLR", "total_num_steps") | BOTH | LOGGING, ON_THE_HOST),
    "LLaMA-Factory": (SIZES | FP16 | BF16 | UNTESTED | BOTH, ON_THE_HOST),
    "FastChat": (auto("train_batch_size", "micro_batch_size_per_gpu") | ADAMW | BOTH, ON_THE_HOST),
    "axolotl, stage 2": (SIZES | FP16 | BF16 | ADAMW | zero(2, "optimizer"), {"zero_1": True, "offload": "optimizer"}),
    "axolotl, stage 3": (
        SIZES | UNTESTED | zero(3, "param") | {"zero_force_ds_cpu_optimizer": False, "bf16": {"enabled": True}},
        ON_THE_HOST | {"precision": "bf16"},
    ),
    "older names": (zero(3, cpu_offload=True, cpu_offload_params=True, cpu_offload_use_pin_memory=True), ON_THE_HOST),
    "cosine": (
        schedule("WarmupCosineLR", "total_num_steps")
        | {"optimizer": {"type": "Adam", "params": {"torch_adam": True, "adam_w_mode": True}}}
        | {"communication_data_type": "fp32", "data_types": {"grad_accum_dtype": "fp32"}},
        {"schedule": "cosine"},
    ),
}

FSDP = {
    "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "fsdp_cpu_ram_efficient_loading": True,
    "fsdp_state_dict_type": "SHARDED_STATE_DICT",
}
FSDP_1 = FSDP | {"fsdp_backward_prefetch": "BACKWARD_PRE", "fsdp_sync_module_states": True}
STAGE_3 = {"zero_stage": 3, "zero3_init_flag": True, "zero3_save_16bit_model": True}
ACCELERATE = {
    "PEFT's QLoRA": (FSDP_1 | {"fsdp_offload_params": True, "fsdp_sharding_strategy": "FULL_SHARD"}, ON_THE_HOST),
    "TRL's FSDP2": (FSDP | {"fsdp_version": 2, "fsdp_reshard_after_forward": True}, {"fully_shard": True}),
    "hybrid": (
        FSDP_1 | {"fsdp_version": 1, "fsdp_reshard_after_forward": "HYBRID_SHARD"},
        {"shards_within_hosts": True},
    ),
    "TRL's stage 2": (
        {"zero_stage": 2, "zero3_init_flag": False, "gradient_accumulation_steps": 1, "offload_param_device": "none"},
        {"zero_1": True},
    ),
    "alignment-handbook": (STAGE_3 | {"offload_optimizer_device": "cpu", "offload_param_device": "cpu"}, ON_THE_HOST),
}


def assert_trains_with(expected, **keywords):
    args = extended(optim="adamw_torch", **keywords)
    assert not is_deepspeed_zero3_enabled(), "from_pretrained would load through DeepSpeed"
    trainer = build(CLASSIFY.model("bert", num_hidden_layers=1), args, CLASSIFY.rows(4))
    trainer.train()
    choices = engine_of(trainer.runtime).choices
    assert {name: choices[name].value for name in expected} == expected
    assert len(logged(trainer)) == 1


@pytest.mark.parametrize("project", DEEPSPEED)
def test_a_deepspeed_file(project):
    config, expected = DEEPSPEED[project]
    Path("ds.json").write_text(json.dumps(config))
    assert_trains_with(expected, deepspeed="ds.json")


def test_an_fsdp_file():
    Path("fsdp.json").write_text(json.dumps(FSDP_1))
    assert_trains_with(ON_THE_HOST, fsdp="full_shard auto_wrap offload", fsdp_config="fsdp.json")


@pytest.fixture
def launch_with(monkeypatch):
    """Set the variables that `accelerate launch` makes of a configuration file."""

    def set_variables(section):
        kind = "deepspeed" if "zero_stage" in section else "fsdp"
        config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": kind.upper(), f"{kind}_config": section}
        Path("launch.yaml").write_text(yaml.safe_dump({**config, "mixed_precision": "bf16", "num_processes": 2}))
        args = launch.launch_command_parser().parse_args(["--config_file", "launch.yaml", "train.py"])
        args, *_ = launch._validate_launch_command(args)
        args.deepspeed_fields_from_accelerate_config = ",".join(section)
        variables = prepare_deepspeed_cmd_env(args)[1] if kind == "deepspeed" else prepare_multi_gpu_env(args)
        for name in variables.keys() - os.environ.keys():
            monkeypatch.setenv(name, variables[name])
        monkeypatch.setattr(launcher, "launch_environment", lambda: variables)

    return set_variables


@pytest.mark.parametrize("project", ACCELERATE)
def test_a_file_of_accelerates(launch_with, project):
    section, expected = ACCELERATE[project]
    launch_with(section)
    assert_trains_with({**expected, "precision": "bf16"})


def test_a_launchers_offloading_of_parameters_gives_way_to_an_argument(launch_with):
    launch_with(ACCELERATE["PEFT's QLoRA"][0])
    assert Runtime(fully_shard=False).plan["fully_shard"].value is False
