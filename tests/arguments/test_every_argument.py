"""No field of `TrainingArguments` is ignored in silence."""

import ast
import dataclasses
import inspect
import math
import random
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from transformers import trainer_callback, training_args

import anychip
from anychip import AnychipError
from anychip.arguments import fields
from anychip.arguments.reading import REFUSED
from anychip.batching.balanced import BalancedLayout
from support import ROOT, oracle
from support.tasks import CAUSAL, CLASSIFY, collate
from support.trainers import Recording, build, extended, logged, plain

ROWS = CLASSIFY.rows(16)
UPSTREAM = {field.name for field in dataclasses.fields(transformers.TrainingArguments) if field.init}
HONOURED = set(" ".join(fields.HONOURED.values()).split())


def trained(args, model=None, rows=ROWS, **keywords):
    trainer = build(model or CLASSIFY.model("bert"), args, rows, **keywords)
    trainer.train()
    return trainer


def test_every_upstream_field_is_accounted_for():
    assert UPSTREAM - fields.known_fields() == set(), "Add it to arguments/fields.py."
    assert not HONOURED & {*REFUSED, *fields.TRANSLATED, *fields.UNNEEDED}


def test_the_page_is_the_one_that_the_code_gives():
    page = runpy.run_path(str(ROOT / "docs/generate_arguments.py"))["page"]()
    assert (ROOT / "docs/arguments.md").read_text(encoding="utf-8") == page, "Run docs/generate_arguments.py."
    assert [name for name in fields.known_fields() if f"`{name}`" not in page] == []


def test_each_honoured_field_is_read_by_code_that_runs():
    """One that only the stock loops read would be lost with them."""
    gone = "_inner_training_loop|_run_epoch|_init_training|_prepare_for_training|_finalize|_maybe_log|_save_checkpoint"
    gone += (
        "|evaluation_loop|prediction_loop|_wrap_model|accelerator|_rotate|set_initial|_load_(best|from|opt)|_track_num"
    )
    stock = ast.parse(Path(inspect.getfile(transformers.Trainer)).read_text())
    methods = [node for node in ast.walk(stock) if isinstance(node, ast.FunctionDef) and not re.search(gone, node.name)]
    text = "".join(map(ast.unparse, methods))
    text += inspect.getsource(trainer_callback) + inspect.getsource(transformers.integrations.integration_utils)
    text += inspect.getsource(transformers.trainer.Trainer.get_optimizer_cls_and_kwargs)
    text += "".join(path.read_text() for path in Path(training_args.__file__).parent.glob("trainer_optimizer.py"))
    text += "".join((ROOT / f"core/anychip/arguments/{name}.py").read_text() for name in ("settings", "reading"))
    through_methods = {
        "warmup_steps",
        "log_level",
        "log_level_replica",
        "log_on_each_node",
        "logging_steps",
        "eval_steps",
    }
    names = (HONOURED & UPSTREAM) - through_methods - set(fields.HONOURED["For your script to read"].split())
    assert [name for name in names if not re.search(rf"args\.{name}\b|\"{name}\"", text)] == []


def test_a_field_newer_than_anychip_is_reported(monkeypatch):
    monkeypatch.setitem(fields.HONOURED, "Reporting", "report_to project trackio_space_id")
    with pytest.warns(UserWarning, match="run_name is newer than this anychip"):
        assert "run_name" in build(CLASSIFY.model("bert"), plain(run_name="mine")).plan


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *dict.fromkeys(("jit_mode_eval", "tpu_metrics_debug", "use_ipex", "use_legacy_prediction_loop"), True).items(),
        *{"mp_parameters": "x", "past_index": 2, "tpu_num_cores": 8, "pipeline_parallel_size": 2}.items(),
        *{"optim": "adalomo", "debug": "tpu_metrics_debug"}.items(),
        ("optim", "galore_adamw_layerwise"),
    ],
)
def test_a_refusal_names_the_argument_and_the_alternative(name, value):
    with pytest.raises(AnychipError, match=f"{name}.* is not supported by anychip. .+") as refusal:
        build(CLASSIFY.model("bert"), extended(**{name: value}))
    assert name == "tpu_metrics_debug" or REFUSED.get(name, "") in str(refusal.value)


def test_what_is_not_needed_is_in_the_plan_only_when_it_is_set():
    unneeded = {"dataloader_in_order": False, "eval_accumulation_steps": 2, "average_tokens_across_devices": False}
    unneeded |= {"fsdp_min_num_params": 5, "use_xser": False}
    trainer, usual = trained(extended(**unneeded)), trained(extended(past_index=-1))
    assert all("not needed" in trainer.plan[name].reason for name in unneeded)
    assert not unneeded.keys() & usual.plan.keys()
    oracle.assert_same_weights(trainer.model, usual.model, 0)
    assert (trainer.predict(ROWS).predictions == usual.predict(ROWS).predictions).all()


def test_older_keywords_reach_their_successors():
    args = extended(push_to_hub_organization="team", push_to_hub_token="hf_made_up", xpu_backend="gloo")
    assert (args.hub_model_id, args.hub_token, args.ddp_backend) == ("team/out", "hf_made_up", "gloo")
    assert "hf_made_up" not in str(args) + repr(args) + args.to_json_string()
    assert "train_tokens_per_second" in trained(extended(include_tokens_per_second=True)).state.log_history[0]


def test_replace_is_not_undone_by_a_translated_keyword():
    args = extended(evaluation_strategy="epoch", group_by_length=True)
    quiet = dataclasses.replace(args, eval_strategy="no")
    assert (quiet.eval_strategy, args.eval_strategy) == ("no", "epoch")
    assert trained(quiet).state.global_step == 4
    assert dataclasses.replace(args, evaluation_strategy="steps").eval_strategy == "steps"
    assert quiet.to_dict().keys() <= UPSTREAM


def test_a_users_own_fields_pass_through():
    @dataclasses.dataclass
    class Mine(transformers.TrainingArguments):
        effective_batch_size: str = "to be worked out"
        speedups: float = 2.5
        backend: str = "faiss"

    for cls in (Mine, anychip.adapt(Mine)):
        trainer = trained(cls("out", max_steps=1, save_strategy="no", report_to="none", disable_tqdm=True))
        assert (trainer.plan["rows per step"].value, trainer.runtime.backend.name) == (8, "cpu")
        assert trainer.args.to_dict().items() >= {"speedups": 2.5, "backend": "faiss"}.items()


def test_sequential_sampling():
    recording = Recording()
    trained(extended(train_sampling_strategy="sequential"), data_collator=recording)
    assert recording.rows == [tuple(row["input_ids"]) for row in ROWS]
    with pytest.raises(AnychipError, match="train_sampling_strategy is 'sorted'. Give one of random"):
        trained(extended(train_sampling_strategy="sorted"))


def test_rebalanced_batches_are_the_same_steps_with_less_padding():
    rows, tokens = CAUSAL.rows(37, longest=40), {}
    expected = CAUSAL.model("llama")
    oracle.train(expected, rows, 12, epochs=2)
    for strategy in ("random", "batch_rebalance"):
        settings = {"gradient_accumulation_steps": 3, "num_train_epochs": 2, "include_num_input_tokens_seen": "all"}
        trainer = trained(extended(train_sampling_strategy=strategy, **settings), CAUSAL.model("llama"), rows)
        oracle.assert_same_weights(trainer.model, expected)
        tokens[strategy] = trainer.state.num_input_tokens_seen
    assert tokens["batch_rebalance"] < tokens["random"]


def test_balanced_pieces_hold_each_row_once_and_are_never_larger_than_plain_ones():
    rng = random.Random(0)
    for _ in range(300):
        lengths = [rng.choice((0, 1, 5, 9, 200)) for _ in range(rng.randint(1, 30))]
        sizes = {"step_rows": len(lengths), "piece_rows": rng.randint(1, 6), "processes": rng.randint(1, 4)}
        layout = BalancedLayout(**sizes, lengths=lengths)
        shares = [layout.pieces(range(len(lengths)), rank) for rank in range(layout.processes)]
        pieces = [piece for share in shares for piece in share]
        assert sorted(row for piece in pieces for row in piece) == list(range(len(lengths)))
        assert all(pieces)
        assert max(map(len, shares)) <= layout.accumulation
        assert max(len(p) * max(lengths[row] for row in p) for p in pieces) <= layout.piece_rows * max(lengths)


@pytest.mark.parametrize("filtered", [True, False])
def test_the_filter_on_logged_losses(filtered):
    class Spoiled(anychip.Trainer):
        def compute_loss(self, *values, **keywords):
            return super().compute_loss(*values, **keywords) * (math.nan if self.state.global_step == 1 else 1)

    trainer = trained(plain(logging_nan_inf_filter=filtered, logging_steps=2), cls=Spoiled)
    assert [math.isfinite(loss) for loss in logged(trainer)] == [filtered, True]


def test_the_backend_is_asked_to_empty_its_cache():
    trainer, steps = build(CLASSIFY.model("bert"), plain(torch_empty_cache_steps=3), ROWS), []
    trainer.runtime.backend.release_memory = lambda: steps.append(trainer.state.global_step)
    trainer.train()
    assert steps == [0, 3]


def test_the_search_for_overflow():
    model = CLASSIFY.model("bert", attn_implementation="eager")
    model.classifier.weight.data[0, 0] = math.inf
    with pytest.raises(ValueError, match="inf/nan detected"):
        trained(plain(debug="underflow_overflow"), model)


@pytest.mark.parametrize(("name", "dtype"), [("bf16_full_eval", torch.bfloat16), ("fp16_full_eval", torch.float16)])
def test_evaluation_in_half_precision(name, dtype):
    trainer = trained(extended(**{name: True}, eval_strategy="epoch"), eval_dataset=ROWS)
    assert trainer.model.dtype == torch.float32
    (in_full,) = logged(trainer, "eval_loss")
    assert in_full == pytest.approx(oracle.evaluate(trainer.model, ROWS))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(in_full, rel=0.05)
    assert trainer.model.dtype == dtype


def test_objects_among_the_outputs_are_gathered_as_rows():
    class Naming(anychip.Trainer):
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            return None, [f"class {label}" for label in inputs["labels"]], inputs["labels"]

    args = plain(eval_use_gather_object=True, per_device_eval_batch_size=5)
    output = build(CLASSIFY.model("bert"), args, cls=Naming).predict(ROWS)
    assert output.predictions == [f"class {row['labels']}" for row in ROWS]
    assert output.label_ids.tolist() == collate(ROWS)["labels"].tolist()


def test_activation_checkpointing_under_either_name():
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        args = extended(**{name: True, f"{name}_kwargs": {"use_reentrant": True}}, max_steps=1)
        model = trained(args).model
        assert model.is_gradient_checkpointing
        assert model.bert.encoder.layer[0]._gradient_checkpointing_func.keywords["use_reentrant"]
