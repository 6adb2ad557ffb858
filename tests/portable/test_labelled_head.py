"""The head and the loss run only where there is a label, in chunks, and give the plain gradient."""

import copy
from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.utils import ModelOutput

import anychip
from anychip.contracts import Pass, Request
from anychip.portable.speedups import chunked_loss, labelled_head
from anychip.portable.speedups.lazy_logits import LazyLogits
from support.faults import At
from support.speedups import trains_like_a_plain_loop, used
from support.tasks import CAUSAL, COMPLETE, MASKED, TRANSLATE, collate
from support.trainers import build, extended

#: No other dimension of the models or the batches has this size.
TOKENS = 53
CHUNK = 5
TOPIC = "speed-up labelled_head"


class Logits(TorchDispatchMode):
    """Counts the positions for which logits are computed, and the most at once."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_product = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        if is_product and result.shape[1] == TOKENS and args[-1].shape == (16, TOKENS):
            self.counts.append(len(result))
        return result


def head_of(model, loss_only=True):
    backend = SimpleNamespace(move=lambda tensor: tensor, is_out_of_memory=lambda error: False)
    context = SimpleNamespace(
        model=model, training=True, loss_only=loss_only, backend=backend, request=Request(), plan=anychip.Plan()
    )
    return labelled_head.create(context, CHUNK * TOKENS)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def compare(model, batch, loss_of=lambda output: output.loss, loss_only=True, tolerance=1e-5, scale=1):
    """Run one pass with the speed-up and one without. Return the speed-up, and the sizes of its logits."""
    plain, speedup = copy.deepcopy(model), head_of(model, loss_only)
    expected = loss_of(plain(**batch))
    (expected * scale).backward()
    with speedup.for_pass(Pass(may_skip_padding=True, trial=True)), Logits() as logits:
        found = loss_of(model(**batch))
        (found * scale).backward()
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True)
    torch.testing.assert_close(gradients(model), gradients(plain), atol=tolerance * scale, rtol=tolerance)
    return speedup, logits.counts


def llama(**changes):
    return CAUSAL.model("llama", vocab_size=TOKENS, **changes)


def like_llama(family, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
    tokens = {"vocab_size": TOKENS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = transformers.AutoConfig.for_model(family, **sizes, **tokens, num_key_value_heads=2, **changes)
    return transformers.AutoModelForCausalLM.from_config(settings)


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    model = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=TOKENS, d_model=16, dropout=0.0, **halves)
    )
    model.final_logits_bias.normal_()
    return model


def with_lora(*layers):
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=list(layers), init_lora_weights=False))


MODELS = {
    "tied": (lambda: llama(tie_word_embeddings=True), COMPLETE),
    "with a bias": (lambda: like_llama("phi"), COMPLETE),
    "capped": (lambda: CAUSAL.model("gemma2", vocab_size=TOKENS, final_logit_softcapping=0.5), COMPLETE),
    "multiplied": (lambda: like_llama("cohere", logit_scale=3.0), COMPLETE),
    "divided": (lambda: like_llama("granite", logits_scaling=0.3), COMPLETE),
    "frozen": (lambda: with_lora("q_proj"), COMPLETE),
    "t5": (lambda: TRANSLATE.model("t5", vocab_size=TOKENS), TRANSLATE),
    "bart": (bart, TRANSLATE),
}


def labels_in(batch, task):
    return int(batch["labels"][:, task is not TRANSLATE :].ne(-100).sum())


@pytest.mark.parametrize(("make", "task"), MODELS.values(), ids=MODELS)
def test_each_labelled_position_gets_its_logits_once_in_a_chunk(make, task):
    batch = collate(task.rows(4))
    speedup, counts = compare(make(), batch, scale=3)
    assert (speedup.idle(), max(counts), sum(counts)) == (None, CHUNK, labels_in(batch, task))


def test_a_loss_over_several_micro_batches_is_divided_by_all_their_labels():
    compare(llama(), {**collate(COMPLETE.rows(4)), "num_items_in_batch": torch.tensor(77)})


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_head_with_an_adapter_is_run_in_chunks():
    speedup, counts = compare(with_lora("lm_head"), collate(COMPLETE.rows(4)))
    assert (speedup.idle(), max(counts)) == (None, CHUNK)


@pytest.mark.parametrize("items", [None, 7])
@pytest.mark.parametrize("make", [llama, lambda: MASKED.model("bert"), bart], ids=["causal", "masked", "bart"])
def test_without_any_label_every_weight_still_gets_its_gradient_of_zeros(make, items):
    batch, model = collate(COMPLETE.rows(2)), make()
    batch["labels"].fill_(-100)
    compare(model, batch | ({"num_items_in_batch": items} if make is llama else {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_the_chunks(dtype):
    with torch.autocast("cpu", dtype):
        _, counts = compare(llama(), collate(COMPLETE.rows(4)), tolerance=0.03, scale=64)
    assert max(counts) == CHUNK


def test_half_precision_chunks_are_summed_in_fp32():
    torch.manual_seed(0)
    hidden, targets = torch.randn(1, 16).expand(600, 16).bfloat16(), torch.zeros(600, dtype=torch.long)
    weights = [torch.zeros(TOKENS, 16, dtype=torch.bfloat16, requires_grad=True) for _ in "12"]
    for weight, chunk in zip(weights, (1, 600), strict=True):
        head = chunked_loss.Head(None, torch.bfloat16, (weight, None))
        chunked_loss.summed_linear_loss(head, hidden, targets, chunk, 1).backward()
    torch.testing.assert_close(weights[0].grad, weights[1].grad)  # A bf16 sum stops growing at 256 terms.


READERS = {
    "a penalty": lambda output: output.loss + output.logits.square().mean(),
    "another cross-entropy": lambda output: functional.cross_entropy(
        output.logits[:, 1:].reshape(-1, TOKENS) / 2, torch.ones(output.logits[:, 1:].shape[:2].numel()).long()
    ),
    "a list": lambda output: output.loss * torch.cat([output.logits, output.logits]).argmax(-1).float().mean(),
}


@pytest.mark.parametrize("loss_of", READERS.values(), ids=READERS)
def test_any_other_reader_gets_real_logits(loss_of):
    speedup, _ = compare(MODELS["capped"][0](), collate(COMPLETE.rows(4)), loss_of, loss_only=False)
    assert "logits are read" in speedup.idle()


def test_logits_that_are_kept_are_those_from_before_the_update():
    model, batch = llama(), collate(COMPLETE.rows(2))
    expected = model(**batch).logits
    with head_of(model, loss_only=False).for_pass(Pass(may_skip_padding=True)):
        output = model(**batch)
    model.lm_head.weight.data.zero_()
    torch.testing.assert_close(output.logits + 0, expected)


def test_a_loss_can_be_differentiated_twice():
    def loss_of(output):
        output.loss.backward(retain_graph=True)
        return output.loss

    assert compare(llama(), collate(COMPLETE.rows(4)), loss_of, loss_only=False)[0].idle() is None


def test_a_loss_of_the_users_that_reads_no_logits_gets_the_speedup():
    trainer = trains_like_a_plain_loop(llama(), COMPLETE.rows(8), loss_of=lambda model, batch: model(**batch).loss ** 2)
    assert "labelled_head" in used(trainer)


@pytest.mark.parametrize("first_reading_step", [1, 99])
def test_the_plan_says_when_the_logits_have_come_to_be_read(first_reading_step):
    class Late(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + (output.logits.mean() if self.state.global_step >= first_reading_step else 0)

    trainer = build(CAUSAL.model("llama"), extended(speedups=["labelled_head"]), CAUSAL.rows(12), Late)
    trainer.train()
    assert ("labelled_head" in used(trainer), "logits" in trainer.plan) == (True, first_reading_step == 1)


def test_a_loss_that_reads_other_positions_than_expected_is_left_alone():
    model = transformers.BartForCausalLM(bart().config)  # It does not shift its labels.
    assert "reads other positions" in trains_like_a_plain_loop(model, COMPLETE.rows(8)).plan[TOPIC].reason


def test_a_tied_weight_gets_its_gradient_without_a_copy(monkeypatch):
    made, kept, backward = [], [], chunked_loss._LinearLoss.backward

    def noting(context, factor):
        made.append(context.gradients[1].data_ptr())
        return backward(context, factor)

    monkeypatch.setattr(chunked_loss._LinearLoss, "backward", staticmethod(noting))
    model = CAUSAL.model("gpt2")
    look = At("on_pre_optimizer_step", 0, lambda: kept.append(model.lm_head.weight.grad.data_ptr()))
    build(model, extended(speedups=True), CAUSAL.rows(4), callbacks=[look]).train()
    assert kept == made[-1:] != []


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="there, both halves call one embedding layer")
def test_embeddings_that_are_tied_only_to_each_other_get_one_full_gradient():
    class Gradients(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket is torch.ops.aten.embedding_dense_backward:
                sizes.append(len(result))
            return result

    model, batch, sizes = TRANSLATE.model("t5", vocab_size=TOKENS), collate(TRANSLATE.rows(4)), []
    model.lm_head.weight = torch.nn.Parameter(torch.randn(TOKENS, 16))
    with Gradients():
        compare(model, batch)
    assert sizes.count(TOKENS) == 2  # The plain pass's, of the encoder and of the decoder.


def test_the_hooks_of_autocast_do_not_bring_the_logits_back():
    trainer, logits = build(llama(), extended(speedups=True, bf16=True), COMPLETE.rows(8)), Logits()
    trainer.add_callback(At("on_step_begin", 1, logits.__enter__))
    trainer.add_callback(At("on_pre_optimizer_step", 1, lambda: logits.__exit__(None, None, None)))
    trainer.train()
    assert len(logits.counts) == 1
    assert logits.counts[0] < sum(label != -100 for row in COMPLETE.rows(8) for label in row["labels"])


@dataclass
class Scores(ModelOutput):
    loss: torch.Tensor = None
    greatest: torch.Tensor = None


def scoring(model, input_ids, attention_mask, labels, masks_metric):
    """Stands in for a library's own head, which returns a metric for each token."""
    logits = model.lm_head(model.model(input_ids, attention_mask=attention_mask).last_hidden_state[:, :-1])
    greatest = logits.amax(-1) * (labels[:, 1:] != -100 if masks_metric else 1)
    return Scores(functional.cross_entropy(logits.transpose(1, 2), labels[:, 1:]), greatest)


@pytest.mark.parametrize("masks_metric", [True, False])
def test_a_patched_forward_is_given_only_the_labelled_positions_if_no_output_changes(masks_metric):
    model, batch = llama(), {**collate(COMPLETE.rows(4)), "masks_metric": masks_metric}
    model.forward = MethodType(scoring, model)
    expected = model(**batch)
    speedup, _ = compare(model, batch)
    with speedup.for_pass(Pass(may_skip_padding=True)), Logits() as logits:
        torch.testing.assert_close(dict(model(**batch)), dict(expected))
    assert logits.counts == [labels_in(batch, COMPLETE) if masks_metric else expected.greatest.numel()]
    assert (speedup.idle() is None) == masks_metric


@pytest.mark.parametrize("operation", ["clone", "exp"])  # The first gives lazy logits, and the second real ones.
def test_logits_that_a_later_step_gives_to_an_autograd_function_are_reported_and_then_computed(operation):
    were_real = []

    class Passing(torch.autograd.Function):
        forward = staticmethod(lambda context, logits: getattr(logits, operation)())
        backward = staticmethod(lambda context, gradient: gradient)

    class Late(anychip.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            if not self.state.global_step:
                return output.loss
            were_real.append(not isinstance(output.logits, LazyLogits))
            return output.loss + Passing.apply(output.logits).mean()

    trainer = build(CAUSAL.model("llama"), extended(speedups=["labelled_head"]), CAUSAL.rows(12), Late)
    with pytest.warns(anychip.AnychipWarning, match="autograd function.*not exact"):
        trainer.train()
    assert were_real == [False, True]
