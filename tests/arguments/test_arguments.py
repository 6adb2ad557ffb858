import copy
import dataclasses
import os
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.state import PartialState

import anychip
from anychip import AnychipError, Runtime
from anychip.arguments.choices import Choice, Choices
from anychip.arguments.keywords import with_environment
from anychip.arguments.renamed import superseded_keywords
from anychip.contracts import ArgumentSpec, Backend
from support import oracle
from support.plugins import register_backend
from support.tasks import CLASSIFY
from support.trainers import LIKE_THE_ORACLE, build, extended, logged, plain

ROWS = CLASSIFY.rows(16)


def trained(args, model=None, **keywords):
    trainer = build(model or CLASSIFY.model("bert"), args, ROWS, **keywords)
    trainer.train()
    return trainer


def computes_in(trainer):
    dtypes = set()
    with trainer.model.classifier.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype)):
        trainer.train()
        assert trainer.predict(ROWS[:8]).predictions.dtype == "float32"
    return dtypes


def test_plain_arguments_train_on_a_backend_whose_vendor_has_fields_of_its_own():
    class Vendor:
        @anychip.hookimpl
        def anychip_arguments(self):
            return [ArgumentSpec(name="mp_plugin", meaning=lambda plugin: {"zero_1": plugin["shard"]})]

    register_backend("vendor")
    anychip.register(Vendor)
    trainer = trained(plain(optim="adamw_torch_fused"))
    assert (trainer.runtime.backend.name, trainer.state.global_step) == ("vendor", 4)
    assert (trainer.plan["fused optimizer"].value, trainer.optimizer.param_groups[0]["fused"]) == (False, False)
    args = plain()
    args.mp_plugin = {"shard": True}
    assert "mp_plugin" in trained(args).plan["zero_1"].reason


def test_removed_keywords_are_translated_and_reported():
    removed = {
        "evaluation_strategy": "epoch",
        "half_precision_backend": "apex",
        "overwrite_output_dir": True,
        "logging_dir": "logs",
        "group_by_length": True,
        "save_safetensors": True,
        "sharded_ddp": "simple",
    }
    with pytest.warns(UserWarning, match="evaluation_strategy='epoch'; it is translated to eval_strategy"):
        args = extended(
            **removed, no_cuda=True, use_mps_device=False, save_strategy="epoch", load_best_model_at_end=True
        )
    trainer = trained(args, eval_dataset=ROWS)
    assert len(logged(trainer, "eval_loss")) == 1
    assert type(trainer._get_train_sampler()).__name__ == "LengthGroupedSampler"
    assert "sharded_ddp" in trainer.plan["zero_1"].reason
    assert "cpu" in trainer.plan["backend"].reason
    assert removed.keys() - transformers.TrainingArguments.__dataclass_fields__.keys() <= trainer.plan.keys()


def test_removed_keywords_reach_subclasses_and_the_argument_parser():
    @dataclasses.dataclass
    class Mine(anychip.TrainingArguments):
        alpha: float = 0.5

    flags = ["--output_dir=out", "--evaluation_strategy=epoch", "--alpha=2", "--zero_1", "--effective_batch_size=7"]
    (args,) = transformers.HfArgumentParser(Mine).parse_args_into_dataclasses(flags)
    assert (args.eval_strategy, args.alpha, args.zero_1, args.effective_batch_size) == ("epoch", 2, True, 7)


def test_old_device_switches_mean_what_they_meant():
    register_backend("faster")
    assert build(CLASSIFY.model("bert"), extended(no_cuda=True)).runtime.backend.name == "cpu"
    with pytest.raises(AnychipError, match="use_mps_device asks for the 'mps' backend"):
        build(CLASSIFY.model("bert"), extended(use_mps_device=True))


def test_tokenizer_is_processing_class():
    tokenizer = object()
    trainer = build(CLASSIFY.model("bert"), plain(), tokenizer=tokenizer)
    assert trainer.processing_class is trainer.tokenizer is tokenizer
    assert "processing_class" in trainer.plan["tokenizer"].reason


@pytest.mark.parametrize(
    ("keywords", "rates"),
    [
        ({"warmup_ratio": 1.0}, [0, 0.025, 0.05, 0.075]),
        ({"warmup_ratio": 0.5}, [0, 0.05, 0.1, 0.1]),
        ({"warmup_steps": 0.5}, [0, 0.05, 0.1, 0.1]),
        ({"warmup_steps": 1.0}, [0, 0.1, 0.1, 0.1]),
        ({"warmup_steps": 1, "warmup_ratio": 1.0}, [0, 0.1, 0.1, 0.1]),
    ],
)
def test_warm_up(keywords, rates):
    trainer = trained(extended(lr_scheduler_type="constant_with_warmup", **keywords))
    assert logged(trainer, "learning_rate") == pytest.approx(rates)


def test_settings_made_afterwards_are_honoured():
    args = plain(lr_scheduler_type="constant_with_warmup")
    args.warmup_ratio = 1.0
    trainer = build(CLASSIFY.model("bert"), args, ROWS)
    args.warmup_ratio, args.bf16 = 0.5, True
    assert computes_in(trainer) == {torch.bfloat16}
    assert logged(trainer, "learning_rate") == pytest.approx([0, 0.05, 0.1, 0.1])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_subclass_that_overrides_device_gets_that_devices_backend(device):
    class OwnDevice(transformers.TrainingArguments):
        @property
        def device(self):
            return torch.device(device)

    register_backend("faster", device_type="other")
    register_backend("meta", priority=-1, create=lambda context: Backend(context, torch.device("meta")))
    os.environ["ANYCHIP_BACKEND"] = "faster"
    trainer = build(CLASSIFY.model("bert"), OwnDevice(**LIKE_THE_ORACLE), ROWS)
    assert trainer.runtime.backend.name == trainer.model.device.type == device
    assert device == "meta" or trainer.train().global_step == 4


def test_fp16_on_a_cpu_is_fp16_and_learns_what_fp32_does():
    trainer = build(CLASSIFY.model("bert"), plain(fp16=True, num_train_epochs=4, learning_rate=0.01), ROWS)
    assert computes_in(trainer) == {torch.float16}
    start = oracle.evaluate(CLASSIFY.model("bert"), ROWS)
    in_fp32 = oracle.evaluate(trained(plain(num_train_epochs=4, learning_rate=0.01)).model, ROWS)
    assert oracle.evaluate(trainer.model, ROWS) == pytest.approx(in_fp32, abs=(start - in_fp32) / 4)


def test_a_model_does_not_stay_in_bf16():
    model = CLASSIFY.model("bert")
    assert computes_in(build(model, plain(bf16=True, use_cpu=True), ROWS)) == {torch.bfloat16}
    assert computes_in(build(model, plain(), ROWS)) == {torch.float32}


def test_the_arguments_fill_in_what_a_given_runtime_left_open():
    runtime = Runtime(backend="cpu")
    assert build(CLASSIFY.model("bert"), plain(), runtime=runtime).runtime is runtime
    assert computes_in(build(CLASSIFY.model("bert"), extended(bf16=True), ROWS, runtime=runtime)) == {torch.bfloat16}


def test_a_second_set_of_arguments_leaves_a_living_trainer_alone():
    first = build(CLASSIFY.model("bert"), plain(), ROWS)
    second = trained(plain(use_cpu=True))
    first.train()
    oracle.assert_same_weights(first.model, second.model, 0)


def test_our_arguments_touch_no_device_until_asked():
    opened = []
    register_backend("spy", create=lambda context: opened.append(1) or Backend(context, torch.device("meta")))
    PartialState._reset_state()
    environment = dict(os.environ)
    args = extended(bf16=True, fsdp="full_shard")
    assert (args.world_size, args.process_index, args.should_save, args.bf16) == (1, 0, True, True)
    assert (opened, PartialState._shared_state) == ([], {})
    assert os.environ.items() - environment.items() <= {("ACCELERATE_MIXED_PRECISION", "no")}
    assert extended().device == torch.device("meta")


def test_saved_arguments_load_without_anychip_and_hold_no_token():
    trainer = build(CLASSIFY.model("bert"), extended(hub_token="hf_secret", precision="bf16"))
    trainer.save_model()
    pickled = Path("out/training_args.bin").read_bytes()
    assert b"anychip" not in pickled
    assert b"hf_secret" not in pickled
    assert (type(trainer.args), trainer.args.hub_token) == (anychip.TrainingArguments, "hf_secret")
    assert copy.deepcopy(trainer.args).world_size == 1


def test_a_users_own_field_is_not_taken_for_ours():
    @dataclasses.dataclass
    class Mine(transformers.TrainingArguments):
        precision: int = 3

    assert trained(Mine(**LIKE_THE_ORACLE)).runtime.precision == "fp32"


def test_token_counts():
    trainer = trained(plain(include_num_input_tokens_seen="non_padding", gradient_accumulation_steps=2))
    assert trainer.state.num_input_tokens_seen == sum(len(row["input_ids"]) for row in ROWS)


def test_torch_compile_is_used():
    graphs = []
    args = plain()
    args.torch_compile, args.torch_compile_backend = True, lambda graph, _: graphs.append(graph) or graph.forward
    args.max_steps = 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trained(args, CLASSIFY.model("bert", num_hidden_layers=1))
    assert graphs


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bf16": True, "precision": "fp16"}, "precision='fp16', but the argument bf16"),
        ({"effective_batch_size": 0}, "effective_batch_size is 0"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size is 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_training(keywords, message):
    with pytest.raises(AnychipError, match=message):
        build(CLASSIFY.model("bert"), extended(**keywords), ROWS)


def test_a_negative_max_grad_norm_means_no_clipping():
    oracle.assert_same_weights(trained(plain(max_grad_norm=-1)).model, trained(plain()).model, 0)


def test_removed_keywords_follow_later_changes():
    args = dataclasses.replace(extended(warmup_ratio=0.5, group_by_length=True), warmup_ratio=0.25)
    args.group_by_length = False
    assert args.get_warmup_steps(100) == 25
    assert type(trained(args)._get_train_sampler()).__name__ == "RandomSampler"


@pytest.mark.filterwarnings("ignore:transformers has removed")
def test_a_keyword_is_superseded_only_if_it_has_a_successor():
    args = extended(evaluation_strategy="epoch", xpu_backend="mpi", ddp_backend="gloo", sharded_ddp="simple")
    assert superseded_keywords(args) == {"evaluation_strategy", "xpu_backend"}


def test_a_choice_knows_whether_it_came_from_the_environment():
    os.environ.update(ANYCHIP_PRECISION="bf16", ANYCHIP_ZERO_1="1")
    choices = with_environment(Choices(zero_1=Choice(False, "the argument zero_1")))
    assert {name: choice.from_environment for name, choice in choices.items()} == {"zero_1": False, "precision": True}


def test_evaluation_follows_arguments_that_were_changed_afterwards():
    trainer = trained(plain())
    trainer.args.bf16 = True
    trainer.evaluate(ROWS)
    assert trainer.runtime.precision == "bf16"


def test_an_override_that_is_never_called_is_reported():
    class Old(anychip.Trainer):
        def _maybe_log_save_evaluate(self, *args):
            raise NotImplementedError

    with pytest.warns(UserWarning, match="never calls your _maybe_log_save_evaluate"):
        trained(plain(), cls=Old)


@pytest.mark.parametrize("order", [1, -1])
def test_another_trainer_class_may_come_before_or_after_ours(order):
    cls = type("Both", (anychip.Trainer, transformers.Seq2SeqTrainer)[::order], {})
    assert trained(transformers.Seq2SeqTrainingArguments(**LIKE_THE_ORACLE), cls=cls).state.global_step == 4


def test_batches_that_are_tuples():
    class OnTuples(anychip.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return (model(inputs[0]) - inputs[1]).square().mean()

    rows = torch.utils.data.TensorDataset(torch.ones(8, 1), torch.ones(8, 1))
    trainer = build(torch.nn.Linear(1, 1), plain(), rows, OnTuples, data_collator=torch.utils.data.default_collate)
    trainer.train()
    assert logged(trainer)[1] < logged(trainer)[0]


def test_a_deep_copy_of_arguments_in_use_still_works():
    copied = copy.deepcopy(build(CLASSIFY.model("bert"), extended()).args)
    with copied.main_process_first():
        assert copied.world_size == 1
