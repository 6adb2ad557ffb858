"""Ways to train. Each makes the stock Trainer's default update, and calls `after_step` once for each batch."""

import functools
import tempfile

import torch
import transformers

import anychip

SEED = 42


def _trainer(trainer_class, workload, steps, after_step, **settings):
    class Calling(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step()

        on_prediction_step = on_step_end

    with tempfile.TemporaryDirectory() as folder:
        args = anychip.TrainingArguments if trainer_class is anychip.Trainer else transformers.TrainingArguments
        args = args(
            folder,
            use_cpu=anychip.active_backend().name == "cpu",
            per_device_train_batch_size=workload.batch,
            per_device_eval_batch_size=workload.batch,
            max_steps=steps or -1,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        keywords = {"processing_class": workload.tokenizer, "callbacks": [Calling]}
        trainer = trainer_class(workload.model, args, workload.collate, workload.rows, **keywords)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train() if steps else trainer.predict(workload.rows)


def _loop(workload, steps, after_step, set_up):
    """`set_up` puts the model and its optimizer on the device, and says how to run backward."""
    device = anychip.active_backend().device
    order = torch.randperm(len(workload.rows), generator=torch.Generator().manual_seed(SEED)).tolist()
    loader = torch.utils.data.DataLoader(workload.rows, workload.batch, sampler=order, collate_fn=workload.collate)
    optimizer = torch.optim.AdamW(workload.model.to(device).train().parameters(), 5e-5, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)
    model, optimizer, backward = set_up(workload.model, optimizer)
    for _, batch in zip(range(steps), loader, strict=False):
        backward(model(**{name: value.to(device) for name, value in batch.items()}).loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        after_step()


def _accelerate(model, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=anychip.active_backend().name == "cpu")
    return *accelerator.prepare(model, optimizer), accelerator.backward


def _fabric(model, optimizer):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator=anychip.active_backend().device.type, devices=1)
    return *fabric.setup(model, optimizer), fabric.backward


_GROUPING = "train_sampling_strategy" in transformers.TrainingArguments.__dataclass_fields__
PEERS = {
    "anychip": functools.partial(_trainer, anychip.Trainer),
    "stock": functools.partial(_trainer, transformers.Trainer),
    "stock-grouped": functools.partial(
        _trainer,
        transformers.Trainer,
        **({"train_sampling_strategy": "group_by_length"} if _GROUPING else {"group_by_length": True}),
    ),
    "accelerate": functools.partial(_loop, set_up=_accelerate),
    "fabric": functools.partial(_loop, set_up=_fabric),
    "bare": functools.partial(_loop, set_up=lambda model, optimizer: (model, optimizer, torch.Tensor.backward)),
}
