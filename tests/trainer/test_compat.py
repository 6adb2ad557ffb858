"""Fails when transformers moves a private name that anychip relies on."""

import ast
import inspect
import re

import torch
import transformers
from accelerate.state import AcceleratorState, PartialState

import anychip
from anychip.contracts import Processes
from anychip.trainer.compat.devices import tell_accelerate
from anychip.trainer.compat.old_signatures import GROWN_SIGNATURES
from support import ROOT
from support.tasks import CLASSIFY
from support.trainers import build, plain

SIGNATURES = {
    "_determine_best_metric": ["metrics", "trial"],
    "_evaluate": ["trial", "ignore_keys_for_eval", "skip_scheduler"],
    "_finish_current_push": [],
    "_get_eval_sampler": ["eval_dataset"],
    "_get_learning_rate": [],
    "_get_num_items_in_batch": ["batch_samples", "device"],
    "_get_output_dir": ["trial"],
    "_get_train_sampler": ["train_dataset"],
    "_inner_training_loop": ["batch_size", "args", "resume_from_checkpoint", "trial", "ignore_keys_for_eval"],
    "_load_best_model": [],
    "_load_callback_state": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_move_model_to_device": ["model", "device"],
    "_prepare_input": ["data"],
    "_prepare_inputs": ["inputs"],
    "_push_from_checkpoint": ["checkpoint_folder"],
    "_remove_unused_columns": ["dataset", "description"],
    "_report_to_hp_search": ["trial", "step", "metrics"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
    "_save_scaler": ["output_dir"],
}
ATTRIBUTES = {"_created_lr_scheduler", "_memory_tracker", "_train_batch_size"}


def private_names(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    names = (getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes)
    return {name for name in names if name and re.match("_[a-z]", name)}


def test_private_methods_have_the_signatures_that_we_use():
    for name, parameters in SIGNATURES.items():
        assert list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[1:] == parameters, name


def test_private_attributes_are_still_there():
    stock = build(CLASSIFY.model("bert"), plain(), cls=transformers.Trainer)
    assert vars(stock).keys() >= ATTRIBUTES
    assert {"_setup_devices", "_n_gpu", "distributed_state"} <= vars(stock.args).keys()


def test_one_package_touches_them_and_this_test_knows_them_all():
    stock = set(dir(build(CLASSIFY.model("bert"), plain(), cls=transformers.Trainer)))
    folder = ROOT / "core/anychip/trainer"
    inside = {name for path in folder.glob("compat/*.py") for name in private_names(path)}
    assert inside & stock == SIGNATURES.keys() | ATTRIBUTES
    ours = vars(anychip.Trainer).keys() | vars(build(CLASSIFY.model("bert"), plain())).keys()
    assert private_names(folder / "trainer.py") & ours & stock == set()


def test_the_parameters_that_old_overrides_lack_are_where_we_think():
    for name, (place, parameter) in GROWN_SIGNATURES.items():
        assert list(inspect.signature(getattr(transformers.Trainer, name)).parameters)[place:] == [parameter], name


def test_accelerates_state_is_filled_as_accelerate_fills_it():
    PartialState._reset_state()
    theirs = dict(vars(PartialState(cpu=True)))
    tell_accelerate(Processes(), torch.device("cpu"))
    assert vars(PartialState()) == theirs
    assert AcceleratorState().deepspeed_plugin is None


def test_memory_metrics_are_reported():
    trainer = build(CLASSIFY.model("bert"), plain(skip_memory_metrics=False), CLASSIFY.rows(4))
    assert "train_mem_cpu_alloc_delta" in trainer.train().metrics
