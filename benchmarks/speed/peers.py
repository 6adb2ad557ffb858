"""Ways to train. Each makes the stock Trainer's default update, and tells its `watch` of each batch and each step."""

import functools
from unittest import mock

import torch
import transformers

import anychip
from anychip.testing.checks.tiny_runs import speedups_used
from anychip.trainer.compat.devices import bind_device

SEED = 42
#: The length of a run, which decides whether speed-ups are worth their probe. The race ends it sooner.
STEPS = 2000


def _trainer(workload, watch, *, on_anychip, **settings):
    class Calling(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            watch.after_step()

        on_prediction_step = on_step_end

    device, adapt = watch.device, anychip.adapt if on_anychip else lambda stock: stock
    common = {
        "use_cpu": device.type == "cpu",
        "bf16": watch.bf16,
        "per_device_train_batch_size": workload.batch,
        "per_device_eval_batch_size": workload.batch,
        "max_steps": STEPS,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = adapt(workload.arguments)(watch.folder, **{**common, **workload.settings, **settings})
    if not on_anychip:
        bind_device(args, args.device)  # Or it would spread each step over all of the machine's GPUs.
    trainer = adapt(workload.trainer)(
        model=workload.model,
        args=args,
        data_collator=workload.collate,
        train_dataset=workload.rows,
        processing_class=workload.tokenizer,
        callbacks=[Calling],
        **workload.keywords,
    )
    prepare = trainer._prepare_inputs  # A wrapped collator or a hook on the model would change what anychip does.
    trainer._prepare_inputs = lambda batch: prepare(watch.noted(batch))
    trainer.remove_callback(transformers.PrinterCallback)
    if on_anychip:
        watch.speedups = lambda: speedups_used(trainer.plan)
    trainer.predict(workload.rows) if workload.predicts else trainer.train()


def _speedups_off(workload, watch, **settings):
    # Under full sharding, returning freed tensors would slow this peer down and so flatter the speed-ups.
    with mock.patch("anychip_cpu.allocator.return_freed_tensors"):
        _trainer(workload, watch, on_anychip=True, speedups=False, **settings)


def _padding_free(workload, watch):
    workload.model.set_attn_implementation("flash_attention_2")  # No other keeps the examples apart without a mask.
    _trainer(workload, watch, on_anychip=False, padding_free=True, max_length=None)


def _loop(workload, watch, set_up):
    """`set_up` puts the model and its optimizer on the device, and says how to run backward."""
    device = watch.device
    order = torch.randperm(len(workload.rows), generator=torch.Generator().manual_seed(SEED)).tolist()
    loader = torch.utils.data.DataLoader(workload.rows, workload.batch, sampler=order, collate_fn=workload.collate)
    optimizer = torch.optim.AdamW(workload.model.to(device).train().parameters(), 5e-5, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    model, optimizer, backward = set_up(workload.model, optimizer)
    forward = torch.autocast(device.type, torch.bfloat16)(model) if watch.bf16 else model
    for batch in map(watch.noted, loader):
        backward(forward(**{name: value.to(device) for name, value in batch.items()}).loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        watch.after_step()


def _accelerate(model, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=anychip.active_backend().name == "cpu")
    return *accelerator.prepare(model, optimizer), accelerator.backward


def _fabric(model, optimizer):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator=anychip.active_backend().device.type, devices=1)
    return *fabric.setup(model, optimizer), fabric.backward


_GROUPING = "train_sampling_strategy" in transformers.TrainingArguments.__dataclass_fields__
_anychip, _stock = (functools.partial(_trainer, on_anychip=each) for each in (True, False))
PEERS = {
    "anychip": _anychip,
    "speedups-on": functools.partial(_anychip, speedups=True),
    "speedups-off": _speedups_off,
    "stock": _stock,
    "stock-grouped": functools.partial(
        _stock, **({"train_sampling_strategy": "group_by_length"} if _GROUPING else {"group_by_length": True})
    ),
    "padding-free": _padding_free,
    "liger": functools.partial(_stock, use_liger_kernel=True),
    "accelerate": functools.partial(_loop, set_up=_accelerate),
    "fabric": functools.partial(_loop, set_up=_fabric),
    "bare": functools.partial(_loop, set_up=lambda model, optimizer: (model, optimizer, torch.Tensor.backward)),
}
