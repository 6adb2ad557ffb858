"""What a subclass or a script relies on under the stock Trainer holds here too."""

import logging
import random
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader
from transformers.optimization import Adafactor, AdafactorSchedule

import anychip
from anychip import AnychipError, AnychipWarning
from anychip.cli import main
from support import oracle
from support.faults import At, fits
from support.self_scaled import SELF_SCALED, by_accumulation
from support.subclasses import with_a_critic
from support.tasks import CAUSAL, CLASSIFY, collate
from support.trainers import ADAMW, LIKE_THE_ORACLE, build, extended, logged, plain

BOTH = (transformers.Trainer, anychip.Trainer)
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


@pytest.mark.parametrize("name", SELF_SCALED)
def test_a_loss_that_scales_itself_gets_the_stock_gradient(name):
    # The last step has two micro-batches of its three.
    args, examples = {"gradient_accumulation_steps": 3}, CAUSAL.rows(19)
    trainers = []
    for base in BOTH:
        trainers.append(SELF_SCALED[name](base, CAUSAL.model("llama"), plain(**args), examples))
        trainers[-1].train()
    stock, ours = trainers
    oracle.assert_same_weights(ours.model, stock.model, 1e-6)
    assert logged(ours) == pytest.approx(logged(stock), abs=1e-4)
    assert ours.plan["loss"].value == "scaled as by the stock Trainer"


def test_a_loss_that_scales_itself_is_never_given_another_step():
    def trainer_with(model, **settings):
        args = extended(gradient_accumulation_steps=2, **settings)
        return by_accumulation(anychip.Trainer, model, args, CAUSAL.rows(16))

    with pytest.raises(AnychipError, match="A step has 12 examples.*scaled for 4 x 2 x 1 ranks = 8"):
        trainer_with(CAUSAL.model("llama"), effective_batch_size=12).train()
    with pytest.raises(torch.OutOfMemoryError, match="scaled for micro-batches of this size"):
        trainer_with(fits(CAUSAL.model("llama"), lambda ids: len(ids) < 4), auto_find_batch_size=True).train()


def test_accumulation_from_the_accelerators_settings_shows_in_the_arguments():
    args = plain(accelerator_config={"gradient_accumulation_kwargs": {"num_steps": 3}})
    assert build(CLASSIFY.model("bert"), args).args.gradient_accumulation_steps == 3


@pytest.mark.parametrize("state", ["optimizer_and_scheduler", "rng_state", "scaler"])
def test_overrides_save_and_load_state_of_their_own(state):
    def save(self, folder):
        getattr(super(subclass, self), f"_save_{state}")(folder)
        Path(folder, "own.txt").write_text(str(self.state.global_step))

    def load(self, folder):
        getattr(super(subclass, self), f"_load_{state}")(folder)
        self.loaded = Path(folder, "own.txt").read_text()

    subclass = type("Keeping", (anychip.Trainer,), {f"_save_{state}": save, f"_load_{state}": load})
    first, resumed = (build(CLASSIFY.model("bert", 0.1), plain(**SAVING), CLASSIFY.rows(12), subclass) for _ in "12")
    first.train()
    resumed.train("out/checkpoint-2")
    assert resumed.loaded == "2"
    oracle.assert_same_weights(resumed.model, first.model, 0)


class WritesAround(anychip.Trainer):
    def _save_checkpoint(self, model, trial):
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        (folder / "projector").mkdir(parents=True, exist_ok=True)
        (folder / "projector/before.txt").write_text(str(id(self)))
        super()._save_checkpoint(model, trial)
        (folder / "after.txt").write_text(str(id(self)))


def test_a_subclass_may_write_its_checkpoints_with_the_stock_parts():
    class OwnCheckpoints(anychip.Trainer):
        def _save_checkpoint(self, model, trial):
            folder = f"out/checkpoint-{self.state.global_step}"
            self.save_model(folder)
            for save in (self._save_optimizer_and_scheduler, self._save_scaler, self._save_rng_state):
                save(folder)
            self.state.save_to_json(f"{folder}/trainer_state.json")

    def trainer():
        args = extended(**SAVING, **ADAMW, fp16=True)
        return build(CLASSIFY.model("bert", 0.1), args, CLASSIFY.rows(16), OwnCheckpoints)

    whole, resumed, warm = trainer(), trainer(), trainer()
    whole.train()
    assert Path("out/checkpoint-2/scaler.pt").exists()
    resumed.train("out/checkpoint-2")
    oracle.assert_same_weights(resumed.model, whole.model, 0)
    warm.create_optimizer_and_scheduler(4)
    warm._load_optimizer_and_scheduler("out/checkpoint-2")
    assert len(warm.optimizer.state) == len(whole.optimizer.state) > 0


def test_a_callback_may_replace_the_optimizer():
    def replace(trainer):
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.01, momentum=0.5)
        trainer.lr_scheduler = transformers.get_constant_schedule(trainer.optimizer)

    class Replacing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                replace(trainers[-1])

    trainers = []
    for base in BOTH:
        args = plain(**SAVING, output_dir=base.__module__)
        trainers.append(build(CLASSIFY.model("bert"), args, CLASSIFY.rows(16), base, callbacks=[Replacing]))
        trainers[-1].train()
    oracle.assert_same_weights(trainers[1].model, trainers[0].model, 1e-6)
    saved = torch.load(f"{args.output_dir}/checkpoint-2/optimizer.pt", weights_only=True)
    assert (saved["param_groups"][0]["momentum"], bool(saved["state"])) == (0.5, True)


def test_a_loaders_own_loop_is_kept():
    class Masking(DataLoader):
        def __iter__(self):
            for batch in super().__iter__():
                yield {**batch, "input_ids": batch["input_ids"].index_fill(1, torch.tensor(1), 2)}

    models = []
    for base in BOTH:
        trainer = build(CLASSIFY.model("bert"), plain(), CLASSIFY.rows(8), base)
        trainer.get_train_dataloader = lambda: Masking(CLASSIFY.rows(8), 4, collate_fn=collate)
        trainer.train()
        models.append(trainer.model)
    oracle.assert_same_weights(*models, 1e-6)


def test_probes_leave_a_subclasss_generators_and_buffers_as_they_were():
    def draws(trainer):
        drawn = torch.rand((), generator=trainer.of_torch).item(), trainer.of_numpy.random(), trainer.own.random()
        return *drawn, trainer.counter.num_batches_tracked.add_(1).item()

    class Drawing:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            draws(self)
            return model(**inputs).loss

    after = []
    for base in BOTH:
        subclass = type("Drawing", (Drawing, base), {})
        trainer = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=2), CLASSIFY.rows(8), subclass)
        trainer.of_torch, trainer.of_numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)
        trainer.own, trainer.counter = random.Random(0), torch.nn.BatchNorm1d(1)
        trainer.train()
        after.append(draws(trainer))
    assert after[0] == after[1]


def test_a_subclasss_files_stay_in_its_own_runs_checkpoint():
    first, second, resumed = (
        build(CLASSIFY.model("bert"), plain(**SAVING), CLASSIFY.rows(8), WritesAround) for _ in "123"
    )
    first.train()
    with pytest.warns(AnychipWarning, match="another run's checkpoints"):
        second.train()
    resumed.train("out/checkpoint-2")
    owners = {"out/checkpoint-2": first, "out/_rerun-2/checkpoint-4": second, "out/checkpoint-4": resumed}
    for folder, trainer in owners.items():
        assert {Path(folder, name).read_text() for name in ("projector/before.txt", "after.txt")} == {str(id(trainer))}
    assert main(["checkpoints", "out"]) == 0


def test_a_schedule_that_reads_gradients_logs_the_stock_rates():
    def rates(cls):
        optimizer = Adafactor((model := CLASSIFY.model("bert")).parameters(), lr=None)
        trainer = build(model, plain(), CLASSIFY.rows(12), cls, optimizers=(optimizer, AdafactorSchedule(optimizer)))
        trainer.train()
        return logged(trainer, "learning_rate")

    stock, ours = map(rates, BOTH)
    assert min(ours[1:]) > 0
    assert ours == pytest.approx(stock, rel=1e-4)


def test_scripts_read_the_stock_loader_and_accelerator():
    def facts(cls):
        trainer, seen = build(CLASSIFY.model("bert"), plain(), CLASSIFY.rows(12), cls), []
        loader, accelerator = trainer.get_train_dataloader(), trainer.accelerator
        for step in range(3):
            note = lambda: seen.append(accelerator.gradient_state.end_of_dataloader)  # noqa: E731
            trainer.add_callback(At("on_optimizer_step", step, note))
        trainer.train()
        sizes = (loader.total_batch_size, loader.total_dataset_length, len(loader))
        return isinstance(loader, torch.utils.data.DataLoader), sizes, accelerator.split_batches, seen

    assert facts(anychip.Trainer) == facts(transformers.Trainer) == (True, (4, 12, 3), False, [False, False, True])


def test_a_resumed_run_logs_the_stock_keys_and_tells_of_a_changed_interval():
    build(CLASSIFY.model("bert"), plain(**SAVING), CLASSIFY.rows(8)).train()
    resumed = build(CLASSIFY.model("bert"), plain(**{**SAVING, "save_steps": 3}), CLASSIFY.rows(8))
    with pytest.warns(AnychipWarning, match="save_steps was 2 in the checkpoint and is 3 now"):
        resumed.train("out/checkpoint-2")
    assert set(resumed.state.log_history[2]) == {"epoch", "grad_norm", "learning_rate", "loss", "step"}


def test_the_start_is_logged_as_by_the_stock_trainer():
    def lines(cls):
        trainer, seen = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=2), CLASSIFY.rows(12), cls), []
        logger, handler = logging.getLogger("transformers.trainer"), logging.Handler()
        handler.emit = lambda record: seen.append(record.getMessage())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            trainer.train()
        finally:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)
        return set(seen)

    stock, ours = map(lines, BOTH)
    assert "  Total optimization steps = 2" in ours
    assert ours <= stock


def test_padding_that_cannot_be_left_out_of_the_count_gives_a_warning():
    def without_a_mask(examples):
        return {name: column for name, column in collate(examples).items() if name != "attention_mask"}

    args = plain(include_num_input_tokens_seen="non_padding")
    with pytest.warns(AnychipWarning, match="no padding token"):
        build(CLASSIFY.model("bert"), args, CLASSIFY.rows(4), data_collator=without_a_mask).train()


def test_probes_leave_no_trace_in_a_subclasss_state():
    class Keeping(anychip.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.calls = getattr(self, "calls", 0) + 1
            self.first = len(inputs["labels"]) if self.first is None else self.first
            self.recent.append(self.calls)
            self.seen += 1
            return model(**inputs).loss * self.calls

    trainer = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=2), CLASSIFY.rows(8), Keeping)
    trainer.first, trainer.recent, trainer.seen = None, deque(maxlen=3), torch.zeros(2)
    trainer.train()
    assert (trainer.calls, trainer.first, list(trainer.recent), trainer.seen.tolist()) == (2, 4, [1, 2], [2, 2])
    assert trainer.plan["loss"].value != "scaled as by the stock Trainer"


@pytest.mark.parametrize("name", ["_maybe_log_save_evaluate", "_inner_training_loop"])
def test_a_patch_of_the_stock_class_that_is_never_called_gives_a_warning(name, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, name, lambda *_, **__: None)
    with pytest.warns(AnychipWarning, match=f"never calls your {name}"):
        build(CLASSIFY.model("bert"), plain())


class CountsForAll(torch.optim.SGD):
    """Keeps its count of steps under a key that is no parameter."""

    def step(self, closure=None):
        self.state["steps"] = self.state.get("steps", 0) + 1
        return super().step(closure)


def test_optimizer_state_that_belongs_to_no_parameter_is_resumed():
    for resume in (None, "out/checkpoint-2"):
        optimizer = CountsForAll((model := CLASSIFY.model("bert")).parameters(), 0.1)
        build(model, plain(**SAVING), CLASSIFY.rows(8), optimizers=(optimizer, None)).train(resume)
        assert optimizer.state["steps"] == 4


@pytest.mark.parametrize(("precision", "tolerance"), [({}, 1e-6), ({"fp16": True}, 5e-3)], ids=["fp32", "fp16"])
def test_a_second_optimizer_steps_once_a_step_on_gradients_without_probes_or_scale(precision, tolerance):
    results = []
    for base, args in zip(BOTH, (plain(), extended(**precision)), strict=True):
        args.gradient_accumulation_steps = 2
        trainer, critic = with_a_critic(base, CLASSIFY.model("bert"), args, CLASSIFY.rows(16))
        if scale := getattr(trainer, "runtime", None) and trainer.runtime._engine.precision.loss_scale:
            scale.scale = 256.0  # No step overflows.
        trainer.train()
        results.append(torch.nn.ModuleList([trainer.model, critic]))
    oracle.assert_same_weights(*results, tolerance)


def skipping(base):
    class Skipping(base):
        def training_step(self, model, inputs, num_items_in_batch=None):
            if inputs["input_ids"].sum() % 3 == 0:
                return torch.zeros(())
            return super().training_step(model, inputs, num_items_in_batch)

    return Skipping


def calling_backward(base):
    class Direct(base):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model.train()(**inputs).loss / self.args.gradient_accumulation_steps
            loss.backward()
            return loss.detach()

    return Direct


@pytest.mark.parametrize(("subclass", "task"), [(skipping, CLASSIFY), (calling_backward, CAUSAL)])
def test_a_training_step_may_skip_a_batch_or_call_backward_itself(subclass, task):
    models = [task.model("llama") for _ in BOTH]
    for base, model in zip(BOTH, models, strict=True):
        trainer = build(model, plain(gradient_accumulation_steps=2), task.rows(48), subclass(base))
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
    oracle.assert_same_weights(*models, 1e-6)


class Changing(transformers.TrainerCallback):
    def __init__(self, **changes):
        self.changes = changes

    def on_step_end(self, args, state, control, **_):
        vars(args).update(self.changes)


def test_a_callback_may_change_the_clipping():
    models = [CLASSIFY.model("bert") for _ in BOTH]
    for base, model in zip(BOTH, models, strict=True):
        build(model, plain(), CLASSIFY.rows(12), base, callbacks=[Changing(max_grad_norm=0.01)]).train()
    oracle.assert_same_weights(*models, 1e-6)


def test_a_callbacks_change_of_the_accumulation_is_reported():
    model, expected, rows = CLASSIFY.model("bert"), CLASSIFY.model("bert"), CLASSIFY.rows(12)
    with pytest.warns(AnychipWarning, match="put back to 1"):
        build(model, plain(), rows, callbacks=[Changing(gradient_accumulation_steps=2)]).train()
    oracle.train(expected, rows, 4)
    oracle.assert_same_weights(model, expected)


@dataclass
class OwnArguments(transformers.TrainingArguments):
    @property
    def effective_batch_size(self):
        return 2 * self.per_device_train_batch_size


def test_a_subclass_keeps_attributes_that_have_our_names():
    class Own(transformers.Trainer):
        def __init__(self, *values, **keywords):
            self.tokenizer, self.plan = "words", ["warm up"]
            super().__init__(*values, **keywords)
            self.runtime = 0.0

    args = anychip.adapt(OwnArguments)(**LIKE_THE_ORACLE)
    trainer = build(CLASSIFY.model("bert"), args, CLASSIFY.rows(8), anychip.adapt(Own))
    assert trainer.train().global_step == 2
    trainer.save_model()
    assert (trainer.tokenizer, trainer.plan, trainer.runtime) == ("words", ["warm up"], 0.0)
    assert args.effective_batch_size == 8


def test_the_accelerator_saves_and_keeps_a_trigger():
    accelerator = build(CLASSIFY.model("bert"), plain()).accelerator
    accelerator.on_main_process(accelerator.save)({"step": 3}, "own.pt")
    assert torch.load("own.pt", weights_only=True) == {"step": 3}
    accelerator.set_trigger()
    assert [accelerator.check_trigger(), accelerator.check_trigger()] == [True, False]
