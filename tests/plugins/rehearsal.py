"""Runs jobs with the built-in plugins' own classes on the stand-in device, and compares them with the CPU's.

python -m plugins.rehearsal [WORD ...] runs the cases whose names have all the words. Under torchrun it runs those for
two ranks. It prints each case that passed, and exits with 1 if any failed.
"""

import os
import sys
import traceback
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import anychip
from anychip.contracts import DeviceMemory
from plugins import stand_in, stand_in_transport
from plugins.disguises import BACKENDS, UNKNOWN, disguised_as
from plugins.stand_in import state
from support import oracle
from support.saving import in_small_parts
from support.tasks import CLASSIFY, COMPLETE, collate
from support.trainers import ADAMW, build, extended, logged

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
#: The error that is allowed, as a fraction of how far training has moved the weights.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.01}
ROWS = COMPLETE.rows(17)


def language_model():
    return COMPLETE.model("llama", num_hidden_layers=1)


def flat(model):
    weights = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([weight.detach().cpu().flatten() for weight in weights])


@cache
def expected():
    model = language_model()
    losses = oracle.train(model, ROWS, 6, max_norm=1.0)
    return flat(model), sum(losses) / len(losses), oracle.evaluate(model, ROWS[:5])


def assert_trained_as_on_the_cpu(model, precision):
    moved = (expected()[0] - flat(language_model())).norm()
    assert (error := (flat(model) - expected()[0]).norm() / moved) < TOLERANCES[precision], error


class LatestStep(transformers.TrainerCallback):
    """Notes the host's waits and the products' types from the end of one step to the end of the next.

    The first steps of a run also probe its loss, which reads the device.
    """

    def on_step_end(self, *_, **__):
        self.waits, self.types = state.waits, state.product_types
        state.waits, state.product_types = [], set()


def assert_within_budget(waits, backend):
    """For a step of two micro-batches. transformers' own waits, such as its look at a mask, are not ours to count."""
    ours = Counter(wait for wait in waits if wait[1].startswith("anychip"))
    if not backend.capabilities.non_blocking_copies:  # Then each of a micro-batch's three tensors has to wait.
        assert ours.pop(("blocking copy", "anychip.contracts.backend.move")) == 6, waits
    assert [kind for kind, _ in ours.elements()] == ["read"], ours


def training_and_evaluation(backend, precision, **layout):
    step, data_ranks = LatestStep(), int(os.environ.get("WORLD_SIZE", 1)) // layout.get("tensor_parallel_size", 1)
    args = extended(
        precision=precision,
        effective_batch_size=6,
        per_device_train_batch_size=4 // data_ranks,
        per_device_eval_batch_size=3,
        max_grad_norm=1.0,
        logging_steps=100,
        **layout,
    )
    trainer = build(language_model(), args, ROWS, callbacks=[step])
    losses = trainer.train().training_loss, trainer.evaluate(ROWS[:5])["eval_loss"]
    chosen = trainer.runtime.backend
    assert (chosen.name, trainer.model.device.type, step.types) == (backend, UNKNOWN, {TYPES[precision]})
    assert not torch.is_autocast_enabled(UNKNOWN)
    assert trainer.plan["verification"].value == ("off" if backend == "cuda" else "passed")
    assert losses == pytest.approx(expected()[1:], rel=TOLERANCES[precision] / 10)
    assert_trained_as_on_the_cpu(trainer.model, precision)
    assert_within_budget(step.waits, chosen)


def an_accumulated_step_reads_the_device_once(backend, family, speedups):
    """This counts transformers' reads too. A micro-batch of one example has no padding."""
    task = CLASSIFY if family == "bert" else COMPLETE
    for size in (1, 3):
        step, sizes = LatestStep(), {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4}
        args = extended(**sizes, speedups=speedups, max_steps=2, logging_steps=100, verify=False)
        build(task.model(family, num_hidden_layers=1), args, task.rows(4 * size), callbacks=[step]).train()
        assert [wait for wait in step.waits if wait[0] == "read"] == [("read", "anychip.runtime.step.update.judge")]


def measuring_adds_no_read(backend, peak):
    step = LatestStep()
    args = extended(
        precision="bf16",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        verify=False,
        performance_metrics=True,
    )
    trainer = build(language_model(), args, ROWS[:12], callbacks=[step])
    trainer.train()
    chosen, memory = trainer.runtime.backend, stand_in.MEMORY
    assert_within_budget(step.waits, chosen)
    assert logged(trainer, "peak_memory_bytes") == [memory["peak"]] * 3
    assert (chosen.peak_flops("bf16"), len(logged(trainer, "mfu"))) == (peak, 3 if peak else 0)
    assert chosen.memory() == DeviceMemory(memory["total"] - memory["allocated"], memory["total"])


def lora_resumes_with_dropout(backend, precision, **layout):
    def run(resume=None):
        transformers.set_seed(0)
        adapters = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
        model = peft.get_peft_model(CLASSIFY.model("bert", 0.2, num_hidden_layers=1), adapters)
        saving = {"save_strategy": "no" if resume else "steps", "save_steps": 1, "output_dir": folder}
        args = extended(precision=precision, max_steps=2, verify=False, **ADAMW, **saving, **layout)
        trainer, before = build(model, args, CLASSIFY.rows(16)), flat(model)
        trainer.train(resume)
        assert not torch.equal(flat(trainer.model), before)
        return flat(trainer.model), logged(trainer)

    folder = f"{backend}-{precision}"
    torch.testing.assert_close(run(), run(f"{folder}/checkpoint-1"), rtol=0, atol=0)


def a_large_model_is_saved_in_parts(backend, async_save):
    def run(resume=None):
        saving = {"save_strategy": "no" if resume else "steps", "save_steps": 1, "async_save": async_save}
        args = extended(output_dir=folder, max_steps=2, verify=False, **ADAMW, **saving)
        trainer = build(COMPLETE.model("gpt2"), args, ROWS)
        trainer.train(resume)
        return flat(trainer.model)

    folder = f"{backend}-in-parts-{async_save}"
    with in_small_parts(largest=4000):
        whole = run()
    assert torch.equal(run(f"{folder}/checkpoint-1"), whole)
    assert torch.equal(flat(transformers.GPT2LMHeadModel.from_pretrained(f"{folder}/checkpoint-2")), whole)
    assert all(len(list(Path(folder).glob(f"checkpoint-1/{name}-*"))) > 2 for name in ("model", "optimizer"))


def offloading_changes_only_where_the_state_is(backend, weights, **layout):
    class OnDevice(transformers.TrainerCallback):
        """Notes the most weights whose state is on the device, while a run is loaded and while it is updated."""

        most = 0

        def note(self, optimizer, *_):
            moments = [each["exp_avg"] for each in optimizer.state.values() if "exp_avg" in each]
            self.most = max(self.most, sum(moment.device.type == UNKNOWN for moment in moments))

        def on_step_begin(self, *_, optimizer, **__):
            self.note(optimizer)

    def run(offload, resume=None):
        def noting(method):
            return lambda optimizer, *args: (method(optimizer, *args), on_device.note(optimizer))[0]

        saving = {"save_strategy": "no" if resume else "steps", "save_steps": 1, "output_dir": f"{folder}-{offload}"}
        args = extended(offload=offload, master_weights=True, max_steps=3, verify=False, **ADAMW, **saving, **layout)
        on_device, adamw = OnDevice(), torch.optim.AdamW
        trainer = build(language_model().to(TYPES[weights]), args, ROWS, callbacks=[on_device])
        with (
            mock.patch("anychip.layout.offloaded_state._BUCKET_BYTES", 1),
            mock.patch.object(adamw, "step", noting(adamw.step)),
            mock.patch.object(adamw, "load_state_dict", noting(adamw.load_state_dict)),
        ):
            trainer.train(resume)
        assert (on_device.most == 1) == bool(offload), on_device.most
        return flat(trainer.model)

    folder = "-".join([backend, weights, *layout])
    kept = run(False)
    assert torch.equal(run("optimizer"), kept)
    assert torch.equal(run("optimizer", f"{folder}-optimizer/checkpoint-1"), kept)


def offloaded_parameters_stay_on_the_host(backend, weights, precision):
    class Where(transformers.TrainerCallback):
        """Notes where weights, gradients and moments are around each update."""

        def on_optimizer_step(self, *_, model, optimizer, **__):
            for weight in model.parameters():
                places.update(each.device.type for each in (weight, weight.grad, optimizer.state[weight]["exp_avg"]))

    def run(offload, resume=None):
        saving = {"save_strategy": "no" if resume else "steps", "save_steps": 1, "output_dir": f"{folder}-{offload}"}
        steps = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        layout = {"offload": offload} if offload else {"fully_shard": True}
        args = extended(precision=precision, speedups=False, **layout, **ADAMW, **steps, **saving)
        loading = {"dtype": TYPES[weights], "use_kernels": False}  # The Hub's kernels do not know the stand-in.
        model = anychip.load_model(transformers.AutoModelForCausalLM, f"{folder}-base", **loading)
        trainer = build(model, args, ROWS, callbacks=[Where])
        places.clear(), state.product_types.clear()
        trainer.train(resume)
        assert places == ({"cpu"} if offload else {UNKNOWN})
        assert TYPES[precision] in state.product_types
        trainer.save_model(folder)
        trainer.runtime.collectives.barrier()
        return flat(transformers.LlamaForCausalLM.from_pretrained(folder)), trainer.evaluate(ROWS[:5])["eval_loss"]

    folder, places = f"{backend}-parameters-{weights}-{precision}", set()
    language_model().save_pretrained(f"{folder}-base")
    anychip.Runtime().collectives.barrier()
    offloaded = run("parameters")
    torch.testing.assert_close(offloaded, run(None), rtol=0, atol=1e-5)
    torch.testing.assert_close(offloaded, run("parameters", f"{folder}-parameters/checkpoint-1"), rtol=0, atol=0)


def a_sharded_model_cannot_be_offloaded_later(backend):
    model = anychip.Runtime(fully_shard=True).prepare(language_model())
    with pytest.raises(anychip.AnychipError, match="already sharded in another layout"):
        anychip.Runtime(offload="parameters").prepare(model)


def offloading_parameters_is_refused(backend, message, **layout):
    with pytest.raises(anychip.AnychipError, match=message):
        anychip.Runtime(offload="parameters", **layout).prepare(language_model())


def offloading_refuses_an_unknown_optimizer(backend):
    class Own(torch.optim.SGD):
        pass

    model = language_model()
    with pytest.raises(anychip.AnychipError, match="Own is not one of torch's"):
        anychip.Runtime(offload="optimizer").prepare(model, Own(model.parameters()))


def own_loop(backend):
    runtime, model = anychip.Runtime(verify=False), language_model()
    model, optimizer = runtime.prepare(model, torch.optim.SGD(model.parameters(), oracle.LEARNING_RATE))
    ordered = [ROWS[index] for index in oracle.epoch_order(len(ROWS), 0)]
    for start in (0, 6, 12):
        state.waits.clear()
        runtime.train_step(model, optimizer, collate(ordered[start : start + 6]), micro_batch_size=4, max_grad_norm=1.0)
    assert_within_budget(state.waits, runtime.backend)
    assert_trained_as_on_the_cpu(model, "fp32")


def the_stand_in_is_strict(backend):
    device = anychip.Runtime().device
    on_device = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="both acme and the CPU"):
        on_device + torch.ones(2)
    with pytest.raises(TypeError, match="no float64"):
        on_device.double()
    state.waits.clear()
    on_device.sum().item(), on_device.cpu(), on_device.nonzero(), on_device[on_device > 0]
    torch.ones(2).to(device), torch.tensor([1], device=device), torch.ones(2).to(device, non_blocking=True)
    assert Counter(kind for kind, _ in state.waits) == {"read": 4, "blocking copy": 2}
    for use in (lambda: on_device[torch.tensor([2], device=device)], on_device.sum):
        with pytest.raises(RuntimeError, match="device-side assert"):
            use()
    state.lost = None


def a_loss_that_reads_the_count_gets_it_without_a_wait(backend):
    class Counting(anychip.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.count = num_items_in_batch
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    step, model = LatestStep(), CLASSIFY.model("bert", num_hidden_layers=1)
    trainer = build(model, extended(logging_steps=100), CLASSIFY.rows(7), Counting, callbacks=[step])
    trainer.train()
    assert (trainer.count.device.type, trainer.count.item()) == (UNKNOWN, 3)
    assert_within_budget(step.waits, trainer.runtime.backend)


def features_are_found_by_trying_them(backend):
    def found():
        capabilities = anychip.Runtime().backend.capabilities
        return capabilities.float64, capabilities.fused_optimizers

    assert found() == (True, True)
    with mock.patch.object(state, "has_float64", False):
        assert found() == (False, True)
    with mock.patch("torch._fused_adamw_", side_effect=NotImplementedError):
        assert found() == (True, False)


def the_transport_refuses_host_tensors(backend):
    with pytest.raises(RuntimeError, match="given a tensor on the CPU"):
        dist.all_reduce(torch.ones(1))


def on_one_rank():
    yield "mps", the_stand_in_is_strict, {}
    yield UNKNOWN, features_are_found_by_trying_them, {}
    yield "cuda", a_loss_that_reads_the_count_gets_it_without_a_wait, {}
    yield "cuda", own_loop, {}
    for family in ("bert", "llama"):
        yield "cuda", an_accumulated_step_reads_the_device_once, {"family": family, "speedups": False}
    yield "cuda", an_accumulated_step_reads_the_device_once, {"family": "llama", "speedups": True}
    yield UNKNOWN, offloading_changes_only_where_the_state_is, {"weights": "bf16"}
    yield UNKNOWN, offloading_refuses_an_unknown_optimizer, {}
    for async_save in (False, True):
        yield "cuda", a_large_model_is_saved_in_parts, {"async_save": async_save}
    for backend, peak in {UNKNOWN: None, "cuda": 312e12, "mps": None, "neuron": 667e12 / 4}.items():
        yield backend, measuring_adds_no_read, {"peak": peak}
    for backend, precision in product(BACKENDS, TYPES):
        yield backend, training_and_evaluation, {"precision": precision}
    for backend, precision in {UNKNOWN: "fp32", "cuda": "bf16", "mps": "fp16", "neuron": "bf16"}.items():
        yield backend, lora_resumes_with_dropout, {"precision": precision}
    yield "mps", offloading_parameters_is_refused, {"message": "Set offload='optimizer'"}
    yield "cuda", offloaded_parameters_stay_on_the_host, {"weights": "fp32", "precision": "bf16"}


def on_two_ranks():
    # The others adopt this group, since their own transports are not here.
    assert anychip.Runtime(UNKNOWN).plan["collectives"].value == stand_in_transport.NAME
    ddp = {"ddp_find_unused_parameters": False}  # The search needs pinned memory.
    yield UNKNOWN, the_transport_refuses_host_tensors, {}
    yield UNKNOWN, training_and_evaluation, {"precision": "fp16", "zero_1": True, **ddp}
    yield "cuda", training_and_evaluation, {"precision": "bf16", **ddp}
    yield "cuda", training_and_evaluation, {"precision": "bf16", "tensor_parallel_size": 2}
    yield "cuda", lora_resumes_with_dropout, {"precision": "fp16", "zero_1": True, **ddp}
    yield UNKNOWN, offloading_changes_only_where_the_state_is, {"weights": "bf16", "zero_1": True, **ddp}
    yield UNKNOWN, offloading_changes_only_where_the_state_is, {"weights": "fp32", "tensor_parallel_size": 2}
    yield "cuda", training_and_evaluation, {"precision": "bf16", "fully_shard": True}
    yield UNKNOWN, offloaded_parameters_stay_on_the_host, {"weights": "fp16", "precision": "fp16"}
    yield "cuda", a_sharded_model_cannot_be_offloaded_later, {}
    yield "cuda", offloading_parameters_is_refused, {"message": "drop tensor_parallel_size", "tensor_parallel_size": 2}
    yield "neuron", training_and_evaluation, {"precision": "fp32", **ddp}


def main(words):
    stand_in.install(UNKNOWN)
    stand_in_transport.install()
    is_alone, failed = "RANK" not in os.environ, False
    for backend, job, settings in on_one_rank() if is_alone else on_two_ranks():
        name = " ".join([backend, job.__name__, *(f"{key}={value}" for key, value in settings.items())])
        if not all(word in name for word in words):
            continue
        try:
            with disguised_as(backend):
                job(backend, **settings)
            assert not state.lost, state.lost
            print(f"passed: {name}")
        except Exception:
            if not is_alone:
                raise  # The other rank may be waiting.
            print(f"{traceback.format_exc(limit=-6)}FAILED: {name}", file=sys.stderr)
            failed, state.lost = True, None
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
