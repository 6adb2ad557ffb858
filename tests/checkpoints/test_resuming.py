import random
import shutil

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers

import anychip
from anychip import AnychipError
from support.commands import write_language_model
from support.oracle import assert_same_weights
from support.saving import ROWS, SAVING, checkpoints, trainer_for
from support.tasks import CAUSAL, CLASSIFY, MASKED, collate
from support.trainers import Recording, build, logged, plain


def augmenting(rows):
    batch = collate(rows)
    noise = torch.randint(3, ()) + random.randrange(3) + np.random.randint(3)
    return {**batch, "input_ids": (batch["input_ids"] + noise) % 40}


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {**ROWS[index], "input_ids": augmenting([ROWS[index]])["input_ids"][0].tolist()}


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in random.sample(range(len(ROWS)), len(ROWS)))


class OwnGenerators(anychip.Trainer):
    """Its loader shuffles, and its collator masks, by generators of their own."""

    def get_train_dataloader(self):
        def masking(rows):
            masking.generator = masking.generator or torch.Generator().manual_seed(1)
            return {**collate(rows), "labels": torch.randint(3, (len(rows),), generator=masking.generator)}

        masking.generator = None
        return torch.utils.data.DataLoader(ROWS, 4, True, collate_fn=masking, generator=torch.Generator())


class AugmentingWrapper:
    """It holds a collator that draws nothing, under the name that transformers' own wrapper uses."""

    data_collator = staticmethod(transformers.default_data_collator)
    __call__ = staticmethod(augmenting)


STACKED = {"data_collator": transformers.default_data_collator}
EVEN_ROWS = [{"input_ids": (row["input_ids"] * 4)[:4], "labels": row["labels"]} for row in ROWS]


class AugmentedTable(datasets.Dataset):
    def __getitems__(self, indices):
        return [{name: values[0] for name, values in augmenting([EVEN_ROWS[index]]).items()} for index in indices]


class TransformsLate(transformers.TrainerCallback):
    """It gives the data set a transform for the length of each epoch."""

    def on_epoch_begin(self, *_, train_dataloader, **__):
        train_dataloader.dataset.set_transform(
            lambda columns: {**columns, "labels": [random.randrange(3) for _ in columns["labels"]]}
        )

    def on_epoch_end(self, *_, train_dataloader, **__):
        train_dataloader.dataset.reset_format()


WORKERS = {"dataloader_num_workers": 1, "save_steps": 2, "dataloader_pin_memory": False}


@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        ({"eval_strategy": "epoch"}, {}),
        ({"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 3}, {}),
        ({"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}, {"data_collator": augmenting}),
        ({"group_by_length": True}, {}),
        ({"fp16": True}, {}),
        ({"max_steps": 8}, {"rows": Shuffled(), "data_collator": augmenting}),
        ({**WORKERS, "dataloader_num_workers": 2}, {"rows": Augmented()}),
        ({**WORKERS, "dataloader_persistent_workers": True, "eval_strategy": "epoch"}, {"rows": Augmented()}),
        ({**WORKERS, "dataloader_persistent_workers": True, "max_steps": 8}, {"rows": Shuffled()}),
        ({"logging_steps": 3}, {"cls": OwnGenerators}),
        ({}, {"rows": EVEN_ROWS, **STACKED}),
        ({}, {"rows": AugmentedTable.from_list(EVEN_ROWS), **STACKED}),
        ({}, {"rows": datasets.Dataset.from_list(EVEN_ROWS), "callbacks": [TransformsLate], **STACKED}),
        ({"remove_unused_columns": False}, {"data_collator": AugmentingWrapper()}),
    ],
    ids=[
        *("steps", "epochs", "augmentation", "length grouping", "fp16", "stream", "workers", "kept", "fed", "own"),
        *("nothing draws", "a subclass draws", "a late transform draws", "a wrapper draws"),
    ],
)
def test_resuming_from_any_step_is_exact(settings, keywords):
    whole = trainer_for(settings, **keywords)
    whole.train()
    assert len(checkpoints()) >= 3
    for name in checkpoints():
        resumed = trainer_for({**settings, "output_dir": "resumed", "save_strategy": "no"}, seed=1, **keywords)
        resumed.train(f"out/{name}")
        assert_same_weights(resumed.model, whole.model, 0)
        assert logged(resumed) == logged(whole)


def test_workers_draw_anew_for_each_batch_and_epoch():
    def drawing(rows):
        return {"draws": torch.tensor([[random.random(), np.random.rand(), torch.rand(())]], dtype=torch.float64)}

    loader = anychip.Runtime().prepare(torch.utils.data.DataLoader(ROWS, 4, collate_fn=drawing, num_workers=2))
    assert len(torch.cat([batch["draws"] for _ in range(2) for batch in loader]).unique()) == 2 * 4 * 3


def test_the_argument_resumes_and_skipped_rows_are_not_loaded():
    whole = trainer_for()
    whole.train()
    recording = Recording()
    args = plain(**SAVING, resume_from_checkpoint="out/checkpoint-6")
    resumed = build(CLASSIFY.model("bert", 0.1), args, ROWS, data_collator=recording)
    resumed.train()
    assert len(recording.rows) == 6
    assert_same_weights(resumed.model, whole.model, 0)


def test_a_resume_keeps_the_rows_of_a_step():
    whole = trainer_for(dropout=0)
    whole.train()
    resumed = trainer_for({"per_device_train_batch_size": 3, "optim": "adamw_torch"}, dropout=0)
    with pytest.warns(UserWarning, match="keeps its 4 examples a step, not 3"):
        resumed.train("out/checkpoint-2")
    assert logged(resumed) == pytest.approx(logged(whole), abs=1e-5)


@pytest.mark.parametrize("writer", [transformers.Trainer, None], ids=["stock to ours", "ours to stock"])
def test_checkpoints_cross_to_and_from_the_stock_trainer(writer):
    whole = build(CLASSIFY.model("bert", 0.1), plain(**SAVING), ROWS, writer)
    whole.train()
    resumed = build(CLASSIFY.model("bert", 0.1, 1), plain(**SAVING), ROWS, None if writer else transformers.Trainer)
    resumed.train("out/checkpoint-2")
    assert_same_weights(resumed.model, whole.model, 0)
    assert_same_weights(type(whole.model).from_pretrained("out/checkpoint-8"), whole.model, 0)


def test_true_needs_a_checkpoint_and_auto_does_not():
    with pytest.raises(AnychipError, match="no checkpoint to resume in out"):
        trainer_for().train(True)
    trainer_for({"max_steps": 10}).train("auto")
    resumed = trainer_for({"max_steps": 11})
    resumed.train(True)
    assert resumed.plan["resume"].value == "step 10"


def test_the_best_checkpoint_is_found_after_the_folder_has_moved():
    scores = iter([9, 1, 1, 1])
    settings = {"eval_strategy": "steps", "metric_for_best_model": "score", "load_best_model_at_end": True}
    keywords = {"compute_metrics": lambda _: {"score": next(scores)}}
    trainer_for({**settings, "max_steps": 2}, **keywords).train()
    shutil.move("out", "moved")
    resumed = trainer_for({**settings, "max_steps": 4, "output_dir": "moved"}, **keywords)
    resumed.train(True)
    assert_same_weights(resumed.model, type(resumed.model).from_pretrained("moved/checkpoint-1"), 0)


def test_a_checkpoint_of_another_model_is_refused():
    trainer_for({"max_steps": 1}).train()
    with pytest.raises(AnychipError, match="another model: size mismatch for classifier"):
        build(CLASSIFY.model("bert", num_labels=5), plain(**SAVING), ROWS).train(True)
    with pytest.raises(AnychipError, match="they differ"):
        build(CLASSIFY.model("roberta"), plain(**SAVING), ROWS).train(True)


def test_weights_alone_resume_with_a_warning_and_keep_the_schedule():
    whole = trainer_for({"save_only_model": True})
    whole.train()
    resumed = trainer_for()
    with pytest.warns(UserWarning, match="optimizer starts afresh"):
        resumed.train("out/checkpoint-3")
    assert logged(resumed, "learning_rate") == logged(whole, "learning_rate")


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(48, 8), torch.nn.Linear(8, 48)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.head(self.embed(input_ids)).transpose(1, 2), labels)}


def with_lora():
    return peft.get_peft_model(CAUSAL.model("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def with_lora_and_a_norm():
    model = with_lora()
    model.base_model.model.model.norm.requires_grad_()
    return model


def with_named_lora():
    return peft.get_peft_model(CAUSAL.model("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM"), "mine")


def with_encoded(config, **settings):
    prompt = config(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8, **settings)
    return peft.get_peft_model(CAUSAL.model("llama"), prompt)


@pytest.mark.parametrize(
    "model",
    [
        Tied,
        with_lora,
        with_lora_and_a_norm,
        with_named_lora,
        lambda: with_encoded(peft.PromptEncoderConfig),
        lambda: with_encoded(peft.PrefixTuningConfig, prefix_projection=True),
        lambda: CAUSAL.model("gpt2"),
        lambda: CAUSAL.model("mixtral"),
    ],
)
def test_models_whose_saved_weights_differ_from_their_own(model):
    whole, resumed = (build(model(), plain(**{**SAVING, "max_steps": 2}), CAUSAL.rows(8)) for _ in range(2))
    whole.train()
    resumed.train("out/checkpoint-1")
    assert_same_weights(resumed.model, whole.model, 0)


def test_a_learning_rate_from_numpy_is_resumed():
    whole, resumed = (trainer_for({"learning_rate": np.float64(0.01), "max_steps": 2}) for _ in range(2))
    whole.train()
    resumed.train("out/checkpoint-1")
    assert_same_weights(resumed.model, whole.model, 0)


def test_the_best_checkpoint_is_never_another_runs():
    trainer_for({"max_steps": 1}, seed=1).train()
    scores = iter([9, 1])
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score", "load_best_model_at_end": True}
    trainer = trainer_for({**best, "max_steps": 2, "save_steps": 2}, compute_metrics=lambda _: {"score": next(scores)})
    trainer.train()
    assert_same_weights(trainer.model, type(trainer.model).from_pretrained("out/_rerun-2/checkpoint-2"), 0)


def test_saving_only_the_best():
    scores = iter([1, 9, 2])
    best = {"eval_strategy": "steps", "metric_for_best_model": "score", "load_best_model_at_end": True}
    settings = {**best, "max_steps": 3, "save_strategy": "best"}
    trainer = trainer_for(settings, compute_metrics=lambda _: {"score": next(scores)})
    trainer.train()
    assert_same_weights(trainer.model, type(trainer.model).from_pretrained("out/checkpoint-2"), 0)


def test_a_checkpoint_with_other_label_names_is_refused():
    trainer_for({"max_steps": 1}).train()
    with pytest.raises(AnychipError, match="has the labels"):
        build(CLASSIFY.model("bert", id2label=dict(enumerate("abc"))), plain(**SAVING), ROWS).train(True)


def test_state_in_fp32_for_weights_in_half_precision_is_not_rounded():
    settings = {**SAVING, "optim": "adafactor", "max_steps": 4}
    whole, resumed = (build(CLASSIFY.model("bert").bfloat16(), plain(**settings), ROWS) for _ in range(2))
    whole.train()
    resumed.train("out/checkpoint-2")
    assert_same_weights(resumed.model, whole.model, 0)


def test_a_masking_collator_with_a_seed_goes_on_where_it_was():
    tokenizer = write_language_model()
    tokenizer.add_special_tokens({"mask_token": "[UNK]", "pad_token": "[EOS]"})
    rows = [{"input_ids": row["input_ids"]} for row in CAUSAL.rows(12, longest=60)]

    def start():
        masking = transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)
        return build(MASKED.model("bert"), plain(**SAVING), rows, data_collator=masking)

    whole, resumed = start(), start()
    whole.train()
    resumed.train("out/checkpoint-2")
    assert_same_weights(resumed.model, whole.model, 0)
