"""What subclasses override and call, in today's form and in earlier ones."""

import copy
import pickle
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import anychip
from anychip import AnychipError, adapt
from anychip.contracts import Backend
from support import oracle
from support.plugins import register_backend
from support.subclasses import Clipping, From2023, Preferring, preference_loss, preferences, with_rejected
from support.tasks import CAUSAL, CLASSIFY, TRANSLATE, collate
from support.trainers import ADAMW, LIKE_THE_ORACLE, build, logged, plain

ROWS = CLASSIFY.rows(14)
pytestmark = pytest.mark.usefixtures("without_speedups")


def assert_trains_like_the_oracle(trainer, step_rows, tolerance=1e-5, **how):
    expected = copy.deepcopy(trainer.model)
    losses = oracle.train(expected, trainer.train_dataset, step_rows, **how)
    trainer.train()
    oracle.assert_same_weights(trainer.model, expected, tolerance)
    assert logged(trainer) == pytest.approx(losses, abs=tolerance)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("pieces", [1, 3])
def test_overrides_with_the_signatures_of_2023(pieces, adapted):
    cls = (
        adapt(type("Old", (From2023, transformers.Trainer), {}))
        if adapted
        else type("Old", (From2023, anychip.Trainer), {})
    )
    args = plain(gradient_accumulation_steps=pieces, save_strategy="epoch", eval_strategy="epoch")
    trainer = build(CLASSIFY.model("bert"), args, ROWS, cls, eval_dataset=ROWS)
    assert_trains_like_the_oracle(trainer, 4 * pieces, shuffle=False, loss_of=From2023.loss_of)
    assert logged(trainer, "eval_loss") == [pytest.approx(oracle.evaluate(trainer.model, ROWS, From2023.loss_of))]
    assert all(entry["year"] == 2023 for entry in trainer.state.log_history)
    assert list(Path("out").glob("checkpoint-*/model.safetensors"))


def test_an_old_training_step_that_calls_todays():
    class Passing(anychip.Trainer):
        def training_step(self, model, inputs):
            return super().training_step(model, inputs)

    assert_trains_like_the_oracle(
        build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=3), ROWS, Passing), 12
    )


def test_own_optimizer_loaders_and_predictions():
    class Own(anychip.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.classifier.parameters(), 0.3, momentum=0.5)
            return self.optimizer

        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 3, collate_fn=collate)

        def get_eval_dataloader(self, eval_dataset=None):
            return self.accelerator.prepare(DataLoader(ROWS[:5], 2, collate_fn=collate))

        def get_test_dataloader(self, test_dataset):
            return DataLoader(test_dataset, batch_sampler=[[2], [1, 0]], collate_fn=collate)

        def prediction_step(self, *values, **keywords):
            loss, logits, labels = super().prediction_step(*values, **keywords)
            return loss, None if logits is None else logits.argmax(-1), labels

    trainer = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=2), ROWS, Own)
    expected = CLASSIFY.model("bert")
    oracle.train(
        expected, ROWS, 6, shuffle=False, optimizer=torch.optim.SGD(expected.classifier.parameters(), 0.3, 0.5)
    )
    trainer.train()
    oracle.assert_same_weights(trainer.model, expected)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(oracle.evaluate(expected, ROWS[:5]))
    classes = expected(**collate(ROWS[2::-1])).logits.argmax(-1)
    assert trainer.predict(ROWS).predictions.tolist() == classes.tolist()


def given_optimizers(model):
    optimizer = torch.optim.RMSprop(model.parameters(), 0.01)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))}


@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        ({}, given_optimizers),
        ({}, lambda _: {"optimizer_cls_and_kwargs": (torch.optim.Adagrad, {"lr": 0.05})}),
        ({"optim": "adafactor", "lr_scheduler_type": "cosine_with_restarts"}, lambda _: {}),
        ({"optim": "rmsprop", "lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2}, lambda _: {}),
        (
            {"optim": "adamw_torch", "lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}},
            lambda _: {},
        ),
    ],
)
def test_optimizers_and_schedules_match_the_stock_trainer(settings, keywords):
    models = [CLASSIFY.model("bert", 0.1) for _ in range(2)]
    for model, cls in zip(models, (transformers.Trainer, anychip.Trainer), strict=True):
        build(model, plain(**{**ADAMW, **settings}), ROWS, cls, **keywords(model)).train()
    oracle.assert_same_weights(*models, 0)


class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.EmbeddingBag(48, 3, padding_idx=0)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.words(input_ids)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def test_a_plain_module_evaluates_untrained_then_trains_and_resumes():
    settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    trainer = build(Bag(), plain(**settings), ROWS)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(oracle.evaluate(trainer.model, ROWS))
    assert_trains_like_the_oracle(trainer, 8)
    resumed = build(Bag(), plain(**settings, output_dir="again"), ROWS)
    resumed.train("out/checkpoint-1")
    oracle.assert_same_weights(resumed.model, trainer.model, 0)


def test_clipping_by_hand_sees_the_whole_steps_gradient():
    trainer = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=2), ROWS, Clipping)
    assert_trains_like_the_oracle(trainer, 8, max_norm=Clipping.MAX_NORM)
    assert logged(trainer, "grad_norm") == pytest.approx([Clipping.MAX_NORM] * 2, rel=1e-4)


def test_clipping_by_hand_allows_for_the_loss_scale():
    trainer = build(CLASSIFY.model("bert"), plain(fp16=True, num_train_epochs=2), ROWS, Clipping)
    trainer.train()
    assert logged(trainer, "grad_norm")[-1] == pytest.approx(Clipping.MAX_NORM, rel=1e-3)


def test_the_accelerators_other_calls():
    trainer = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=3))
    accelerator = trainer.accelerator
    torch.testing.assert_close(accelerator.get_state_dict(trainer.model), dict(trainer.model.state_dict()))
    assert (accelerator.gradient_accumulation_steps, accelerator.state.num_processes) == (3, 1)
    with accelerator.split_between_processes("abc") as part:
        assert part == ["a", "b", "c"]
    with pytest.raises(AttributeError, match="has no 'trackers'. Use trainer.runtime"):
        _ = accelerator.trackers


def test_a_second_model_shares_the_precision_while_the_trainer_runs():
    teacher, seen = CLASSIFY.model("bert", seed=1), []
    teacher.classifier.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))

    class Distilling(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            return (model(**inputs).logits - teacher(**inputs).logits.detach()).square().mean()

    trainer = build(CLASSIFY.model("bert"), plain(bf16=True, use_cpu=True, max_steps=1), ROWS, Distilling)
    assert trainer.accelerator.prepare_model(teacher, evaluation_mode=True) is teacher
    trainer.train()
    assert set(seen) == {torch.bfloat16}
    assert teacher(**collate(ROWS)).logits.dtype == torch.float32


def test_trials_of_the_loss_stay_out_of_a_subclasss_own_figures():
    class Counting(anychip.Trainer):
        def __init__(self, *values, **keywords):
            super().__init__(*values, **keywords)
            self.rows, self.sizes = 0, {"by mode": defaultdict(list)}

        def compute_loss(self, model, inputs, *values, **keywords):
            self.rows += len(inputs["labels"])
            self.sizes["by mode"][model.training].append(len(inputs["labels"]))
            return super().compute_loss(model, inputs, *values, **keywords)

    trainer = build(CLASSIFY.model("bert"), plain(gradient_accumulation_steps=2), ROWS, Counting)
    trainer.train()
    trainer.evaluate(ROWS)
    assert (trainer.rows, trainer.sizes["by mode"]) == (28, {True: [4, 4, 4, 2], False: [8, 6]})


@pytest.mark.parametrize("piece_rows", [1, 2, 4])
def test_a_collator_that_makes_two_rows_of_each(piece_rows):
    args = plain(per_device_train_batch_size=piece_rows, gradient_accumulation_steps=8 // piece_rows)
    rows, expected = preferences(14), CAUSAL.model("llama")
    trainer = build(CAUSAL.model("llama"), args, rows, Preferring, data_collator=with_rejected)
    trainer.args.remove_unused_columns = False
    trainer.train()
    optimizer, order = torch.optim.SGD(expected.parameters(), oracle.LEARNING_RATE), oracle.epoch_order(14, 0)
    for step in (order[:8], order[8:]):
        preference_loss(expected, with_rejected([rows[index] for index in step])).backward()
        optimizer.step()
        optimizer.zero_grad()
    oracle.assert_same_weights(trainer.model, expected)
    assert "reproduces the full-batch gradient" in trainer.plan["loss"].reason


def test_a_sequence_to_sequence_trainer_generates_what_the_stock_one_does():
    results = []
    for wrap in (lambda cls: cls, adapt):
        settings = {"predict_with_generate": True, "generation_max_length": 6, "generation_num_beams": 2}
        args = wrap(transformers.Seq2SeqTrainingArguments)(**{**LIKE_THE_ORACLE, **ADAMW}, **settings)
        trainer = build(TRANSLATE.model("t5", 0.1), args, TRANSLATE.rows(10), wrap(transformers.Seq2SeqTrainer))
        trainer.train()
        results.append((trainer.model, trainer.predict(TRANSLATE.rows(11, seed=1), min_length=4)))
    (stock, theirs), (model, ours) = results
    oracle.assert_same_weights(model, stock, 0)
    assert (ours.predictions.tolist(), ours.label_ids.tolist()) == (
        theirs.predictions.tolist(),
        theirs.label_ids.tolist(),
    )
    assert ours.metrics["test_loss"] == pytest.approx(oracle.evaluate(model, TRANSLATE.rows(11, seed=1)))


def test_adapted_arguments_take_our_keywords_and_are_saved_as_the_original():
    cls = adapt(transformers.Seq2SeqTrainingArguments)
    args = cls("out", bf16=True, evaluation_strategy="no", effective_batch_size=5, generation_num_beams=3)
    assert cls is adapt(transformers.Seq2SeqTrainingArguments) is adapt(cls)
    for twin in (pickle.loads(pickle.dumps(args)), copy.deepcopy(args)):
        assert (type(twin), twin.generation_num_beams) == (cls, 3)
    trainer = adapt(transformers.Seq2SeqTrainer)(TRANSLATE.model("t5"), args, tokenizer=None)
    assert (trainer.runtime.precision, trainer.plan["rows per step"].value) == ("bf16", 5)
    trainer.save_model()
    pickled = Path("out/training_args.bin").read_bytes()
    assert b"Seq2SeqTrainingArguments" in pickled
    assert b"anychip" not in pickled
    (parsed,) = transformers.HfArgumentParser(cls).parse_args_into_dataclasses(["--zero_1", "--predict_with_generate"])
    assert (parsed.zero_1, parsed.predict_with_generate) == (True, True)


def test_arguments_with_a_constructor_of_their_own_keep_it():
    class Distilling(transformers.Seq2SeqTrainingArguments):
        def __init__(self, *values, alpha=0.5, **keywords):
            super().__init__(*values, **keywords)
            self.alpha = alpha

    args = adapt(Distilling)("out", alpha=0.1, zero_1=True, predict_with_generate=True)
    assert (args.alpha, args.zero_1, args.predict_with_generate) == (0.1, True, True)


def test_whose_runtime_an_adapted_class_uses():
    register_backend("other", priority=-1)
    cpu, other = anychip.Runtime("cpu"), anychip.Runtime("other")
    model, Seq2Seq, Arguments = (
        TRANSLATE.model("t5"),
        transformers.Seq2SeqTrainer,
        transformers.Seq2SeqTrainingArguments,
    )
    args = adapt(Arguments)(**LIKE_THE_ORACLE)
    assert adapt(Seq2Seq, other)(model, args).runtime is other
    assert adapt(Seq2Seq, other)(model, args, runtime=cpu).runtime is cpu
    assert adapt(Seq2Seq)(model, adapt(Arguments, other)(**LIKE_THE_ORACLE)).runtime is other
    assert adapt(Seq2Seq)(model, args).runtime.backend.name == "cpu"
    assert (adapt(transformers.Trainer), adapt(transformers.TrainingArguments)) == (
        anychip.Trainer,
        anychip.TrainingArguments,
    )


def test_their_constructor_loads_on_the_host_and_then_accelerate_knows_the_device():
    class Loading(transformers.Trainer):
        def __init__(self, args):
            super().__init__(CLASSIFY.model("bert").to(PartialState().device), args)
            self.loaded_on = PartialState().device.type

    register_backend("meta", create=lambda context: Backend(context, torch.device("meta")))
    trainer = adapt(Loading)(plain())
    assert (trainer.loaded_on, trainer.model.device.type, PartialState().device.type) == ("cpu", "meta", "meta")
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("given", [(dict,), ("SFTTrainer",), (transformers.Seq2SeqTrainer, "cpu")])
def test_adapt_refuses_anything_else(given):
    with pytest.raises(AnychipError, match="Give it a class that derives|Pass a Runtime"):
        adapt(*given)


def test_a_training_step_finds_the_model_in_training_mode():
    class Own(anychip.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            modes.append(model.training)
            self.accelerator.backward(loss := self.compute_loss(model, inputs))
            return loss.detach()

    modes = []
    build(CLASSIFY.model("bert").eval(), plain(), CLASSIFY.rows(4), Own).train()
    assert modes == [True]


def test_a_loss_may_change_the_mode_and_the_next_step_changes_it_back():
    class Own(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            modes.extend([model.classifier.training, model.eval().classifier.training])
            return model(**inputs).loss

    modes, model = [], CLASSIFY.model("bert")
    build(model, plain(), CLASSIFY.rows(8), Own).train()
    assert (modes, "train" in vars(model)) == ([True, False] * 2, False)
