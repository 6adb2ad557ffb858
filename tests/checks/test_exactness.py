"""What a probe of the first examples cannot show is made exact, found on a later step, or warned of."""

import copy
import math
import random
import warnings
from functools import partial

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, pad

from support import architectures, late_losses, oracle, sweep
from support.late_losses import Tabular, table, texts
from support.tasks import CAUSAL, CLASSIFY, TAG, Stream, collate
from support.trainers import build, extended, plain

pytestmark = pytest.mark.filterwarnings("error:The (evaluation )?loss is taken")
STEP = 8


def trainer_of(model, examples, size=2, collator=collate, **settings):
    steps = {"max_steps": len(examples) // STEP, "gradient_accumulation_steps": STEP // size}
    args = extended(per_device_train_batch_size=size, remove_unused_columns=False, **steps, **settings)
    return build(model, args, Stream(examples), data_collator=collator)


def equals_the_oracle(model, examples, size=2, collator=collate, **settings):
    oracle.train(expected := copy.deepcopy(model), examples, STEP, shuffle=False, collate=collator)
    (trainer := trainer_of(model, examples, size, collator, **settings)).train()
    oracle.assert_same_weights(model, expected)
    return trainer


def shapes_given_to(model):
    shapes = []
    model.register_forward_pre_hook(lambda _, __, given: shapes.append(given["input_ids"].shape), with_kwargs=True)
    return shapes


@pytest.mark.parametrize("size", [1, 2])
def test_answers_are_scored_over_the_width_of_the_step(size):
    decision = equals_the_oracle(*late_losses.answering(), size).plan["micro-batch width"]
    assert decision.value == "the step's"
    assert f"input_ids from {9 if size == 1 else 7} to 20 wide" in decision.reason


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rotary_embeddings_that_go_by_the_width_from_a_later_step_on(kind):
    equals_the_oracle(*late_losses.stretching(kind))


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_length_groups_leave_such_a_batch_whole(kind):
    model, examples = late_losses.stretching(kind, limit=32)
    examples = examples[:STEP] + texts([120] + [5] * 7)
    trainer = equals_the_oracle(model, examples, STEP, speedups=("length_groups",))
    assert trainer.plan["speed-up length_groups"].value == "used"


def on_the_left(examples):
    width = max(len(example["input_ids"]) for example in examples)
    ids = torch.stack([pad(torch.tensor(each["input_ids"]), (width - len(each["input_ids"]), 0)) for each in examples])
    return {**collate(examples), "input_ids": ids, "attention_mask": ids.ne(0).long()}


@pytest.mark.parametrize("size", [1, 4])
def test_padding_on_the_left_stays_there(size):
    equals_the_oracle(CLASSIFY.model("gpt2"), CLASSIFY.rows(16, longest=70), size, on_the_left)


def test_padding_without_a_mask():
    examples = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in CLASSIFY.rows(16, longest=70)]
    equals_the_oracle(CLASSIFY.model("bert"), examples)


def test_padding_that_is_read_but_never_seen_is_reported():
    model, examples = late_losses.answering()
    trainer = trainer_of(model, list(range(16)), 1, lambda numbers: collate([examples[n] for n in numbers]))
    with pytest.warns(UserWarning, match="or its padding"):
        trainer.train()


def test_a_loss_that_ignores_padding_keeps_its_narrow_micro_batches():
    shapes = shapes_given_to(model := CAUSAL.model("llama"))
    (trainer := trainer_of(model, texts([20, 9, 7, 5, 16, 12, 6, 11]))).train()
    assert shapes[-4:] == [(2, 20), (2, 7), (2, 16), (2, 11)]
    assert trainer.plan["micro-batch width"].value == "its own"


def test_a_mean_over_marked_places_is_found_once_their_counts_differ():
    decision = equals_the_oracle(*late_losses.masked_mean()).plan["loss"]
    assert decision.value == "a mean over the positive values of marked"
    assert "checked on 5 examples, then 2 examples" in decision.reason


def test_a_mean_over_boxes_is_found_once_their_counts_differ():
    def loss(first, second, labels):
        return torch.cat(
            [(row - each["boxes"]).square() for row, each in zip(first + second, labels, strict=True)]
        ).mean()

    def collator(examples):
        boxes = [{"size": torch.ones(2), "boxes": torch.ones(example["boxes"], 4)} for example in examples]
        return {"features": collate(examples)["features"], "labels": boxes}

    trainer = equals_the_oracle(Tabular(loss), table(24, boxes=lambda n: 2 if n < 8 else n % 3 + n % 2), 2, collator)
    assert trainer.plan["loss"].value == "a mean over the entries of labels.boxes"


@pytest.mark.parametrize("even_steps", [0, 1])
@pytest.mark.parametrize("name", late_losses.MASKED_BY_HAND)
def test_a_loss_that_masks_by_hand_is_exact_in_training_and_evaluation(name, even_steps):
    model, examples, collator = late_losses.masked_by_hand(name, even_steps * STEP)
    trainer = equals_the_oracle(model, examples, 2, collator)
    assert trainer.plan["loss"].value == f"a mean {late_losses.MASKED_BY_HAND[name][0]}"
    expected = model(**collator(examples))["loss"].item()
    trainer.args.per_device_eval_batch_size = 5
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("even_steps", [0, 1])
def test_a_mask_by_the_pad_token_is_found_in_micro_batches_without_padding(even_steps):
    model, examples, collator = late_losses.masked_by_hand("pad id", even_steps * STEP)
    model.config = transformers.PretrainedConfig(pad_token_id=47)
    equals_the_oracle(model, examples, 1, collator)


def test_a_nested_column_whose_padding_is_read_gets_the_steps_width():
    def loss(first, second, labels, text):
        return (first + second - text["input_ids"].float().mean(1, keepdim=True) / 9).square().mean()

    def collator(examples):
        return {"features": collate(examples)["features"], "text": late_losses.tokenised(examples)}

    trainer = equals_the_oracle(Tabular(loss), table(24, length=lambda n: 9 if n < 8 else 2 + n % 7), 2, collator)
    assert trainer.plan["micro-batch width"].value == "the step's"


def test_weights_of_examples_that_are_equal_at_first():
    def loss(first, second, labels, weight):
        return (cross_entropy(first + second, labels, reduction="none") * weight).sum() / weight.sum()

    equals_the_oracle(Tabular(loss), table(24, labels=lambda n: n % 4, weight=lambda n: 1.0 if n < 8 else n / 7))


@pytest.mark.parametrize("is_gap", [lambda n: n in (17, 20), lambda n: n not in (17, 20)], ids=["later", "at first"])
def test_gaps_in_a_second_label_column_are_reported(is_gap):
    model, examples = late_losses.two_label_columns(is_gap)
    equals_the_oracle(copy.deepcopy(model), examples[:16])
    with pytest.warns(UserWarning, match="depends on the whole batch") as caught:
        trainer_of(model, examples).train()
    assert sum("The loss is taken" in str(each.message) for each in caught) == 1


def test_a_rival_that_tied_on_a_small_difference_is_tried_again_on_a_large_one():
    def loss(first, second, labels, weight):
        return (cross_entropy(first + second, labels, reduction="none") * weight).sum() / weight.sum()

    examples = table(24, labels=lambda n: n % 4, weight=lambda n: 1 + n % 3 * [0, 1e-6, 1.0][n // 8] + 0.0)
    equals_the_oracle(Tabular(loss), examples)


@pytest.mark.parametrize("weight", [1e-3, 1e-7, 0.0])
def test_a_routers_loss_is_reported_at_any_weight_but_zero(weight):
    model = CAUSAL.model("mixtral", output_router_logits=True, router_aux_loss_coef=weight, num_local_experts=4)
    if not weight:
        equals_the_oracle(model, CAUSAL.rows(8))
        return
    with pytest.warns(UserWarning, match="depends on the whole batch"):
        trainer_of(model, CAUSAL.rows(8)).train()


def test_a_small_term_of_the_whole_batch_that_reaches_few_weights_is_reported():
    def loss(first, second, labels):
        return cross_entropy(first, labels) + 1e-5 * second.mean(0).square().sum()

    with pytest.warns(UserWarning, match="depends on the whole batch"):
        trainer_of(Tabular(loss), table(8, labels=lambda n: n % 4)).train()


def test_in_batch_negatives_are_not_taken_for_a_sum_in_evaluation():
    def loss(first, second, labels):  # The loss of n examples is ln n, and ln 4 = ln 2 + ln 2.
        return cross_entropy(0 * first @ second.T, torch.arange(len(first)))

    trainer = build(Tabular(loss), extended(per_device_eval_batch_size=2))
    with pytest.warns(UserWarning, match="evaluation loss is taken as a mean"):
        assert trainer.evaluate(table(4, labels=lambda n: 0))["eval_loss"] == pytest.approx(math.log(2))


def masked_by_pad_id():
    model, examples, collator = late_losses.masked_by_hand("pad id", STEP)
    return model, examples, 2, collator


def test_an_evaluation_decides_between_weightings_on_later_batches():
    model, examples = late_losses.masked_mean()
    trainer = build(model, extended(per_device_eval_batch_size=5, remove_unused_columns=False))
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(oracle.evaluate(model, examples))


@pytest.mark.parametrize(
    "make", [late_losses.masked_mean, partial(late_losses.stretching, "longrope"), masked_by_pad_id]
)
@pytest.mark.parametrize("step", [1, 2])
def test_a_resume_before_or_after_a_later_check_ends_with_the_same_weights(make, step):
    (whole := trainer_of(*make(), save_strategy="steps", save_steps=1)).train()
    (resumed := trainer_of(*make(), output_dir="resumed")).train(f"out/checkpoint-{step}")
    oracle.assert_same_weights(resumed.model, whole.model, 0)
    assert resumed.plan["loss"] == whole.plan["loss"]


def test_a_resumed_run_warns_again():
    for checkpoint in (None, "out/checkpoint-1"):
        trainer = trainer_of(*late_losses.two_label_columns(lambda n: n % 3 == 0), save_strategy="steps", save_steps=1)
        with pytest.warns(UserWarning, match="depends on the whole batch"):
            trainer.train(checkpoint)


@pytest.mark.parametrize("seed", range(2))
def test_checking_again_adds_under_two_percent_to_the_passes_of_200_steps(seed):
    class Bag(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(48, 48)

        def forward(self, input_ids, attention_mask, labels):
            return {"loss": cross_entropy(self.embedding(input_ids).transpose(1, 2), labels)}

    draw, shapes = random.Random(seed), shapes_given_to(model := Bag())
    trainer_of(model, texts([2 + round(draw.lognormvariate(3, 0.5)) for _ in range(200 * STEP)])).train()
    real, first_probes = 200 * STEP // 2, 3 + 2
    assert 0 < len(shapes) - real - first_probes < 0.02 * real


def test_a_segmentation_models_own_ignored_class():
    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(**sizes, num_labels=3, drop_path_rate=0.0, classifier_dropout_prob=0.0)
    model = transformers.SegformerForSemanticSegmentation(config)
    model.decode_head.batch_norm = torch.nn.Identity()
    examples = architectures.examples("SemanticSegmentation", model, [64] * 8 + list(range(8, 64, 7)))
    trainer = equals_the_oracle(model, examples, 2, architectures.collate)
    assert trainer.plan["loss"].value == "a mean over labels, ignoring 255"


#: Sound and choices whose padding is read, a mean over patches, and attention to the top k of a row.
KNOWN = [("CTC", "wav2vec2"), ("MultipleChoice", "fnet"), ("MaskedImageModeling", "vit"), ("CausalLM", "doge")]


@pytest.mark.parametrize("case", KNOWN, ids="/".join)
def test_the_sweeps_hard_cases_are_exact(case):
    found = sweep.outcomes(*case)
    if isinstance(found, str) and transformers.__version__.startswith("4."):
        pytest.skip(f"With transformers 4, {found}")
    assert {mode: verdict for mode, (verdict, _) in found.items()} == dict.fromkeys(sweep.MODES, "exact"), found


@pytest.mark.slow
@pytest.mark.parametrize(("field", "count"), [("text", 8), ("vision", 2), ("audio", 1), ("multimodal", 2)])
def test_a_slice_of_the_sweep_has_no_silent_case_and_no_crash(field, count):
    cases = [case for case in sweep.cases() if architectures.HEADS[case[0]][0] == field]
    random.Random(0).shuffle(cases)
    trained = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while len(trained) < count:
            if not isinstance(found := sweep.outcomes(*(case := cases.pop())), str):
                trained[case] = found
    assert {verdict for found in trained.values() for verdict, _ in found.values()} <= {"exact", "warned"}, trained


def test_labels_that_padding_adds_are_counted():
    def padded_with_a_class(examples):
        return {**(batch := collate(examples)), "labels": batch["labels"].clamp(min=0)}

    examples, model, expected = TAG.rows(16), TAG.model("bert"), TAG.model("bert")
    args = plain(per_device_train_batch_size=2, gradient_accumulation_steps=4)
    build(model, args, examples, data_collator=padded_with_a_class).train()
    oracle.train(
        expected, examples, 8, loss_of=lambda model, b: model(**{**b, "labels": b["labels"].clamp(min=0)}).loss
    )
    oracle.assert_same_weights(model, expected)
