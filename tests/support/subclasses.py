"""Trainers as users write them, which are tried both in one process and in several."""

import torch
from torch.nn.functional import cross_entropy, logsigmoid
from torch.utils.data import SequentialSampler

import anychip
from support.tasks import CAUSAL, collate
from support.trainers import build


class From2023:
    """Overrides with the signatures of that year, when `accelerator.backward` divided by the accumulation."""

    @staticmethod
    def loss_of(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return cross_entropy(logits / 2, batch["labels"])

    def compute_loss(self, model, inputs, return_outputs=False):
        loss = self.loss_of(model, inputs)
        return (loss, {}) if return_outputs else loss

    def training_step(self, model, inputs):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        assert not (self.use_apex or self.do_grad_scaling)
        self.accelerator.backward(loss)
        return loss.detach() / self.args.gradient_accumulation_steps

    def log(self, logs):
        super().log({**logs, "year": 2023})

    def _get_train_sampler(self):
        return SequentialSampler(self.train_dataset)

    def _save_checkpoint(self, model, trial, metrics=None):
        super()._save_checkpoint(model, trial, metrics)

    def save_model(self, output_dir=None):
        super().save_model(output_dir)


class Clipping(anychip.Trainer):
    """The step of a hand-written accelerate loop."""

    MAX_NORM = 0.05

    def training_step(self, model, inputs, num_items_in_batch=None):
        with self.accelerator.accumulate(model), self.accelerator.no_sync(model):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self.accelerator.clip_grad_norm_(model.parameters(), self.MAX_NORM)
        return loss


def preferences(count):
    return [
        {"chosen": good, "rejected": bad} for good, bad in zip(CAUSAL.rows(count), CAUSAL.rows(count, 1), strict=True)
    ]


def with_rejected(rows):
    return collate([row[name] for name in ("chosen", "rejected") for row in rows])


def preference_loss(model, batch):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].transpose(1, 2)
    chosen, rejected = cross_entropy(logits, batch["labels"][:, 1:], reduction="none").sum(1).chunk(2)
    return -logsigmoid((rejected - chosen) / 10).mean()


class Preferring(anychip.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return preference_loss(model, inputs)


def with_a_critic(base, model, args, rows, **keywords):
    """A Trainer that also trains `critic`, which its loss calls, with an optimizer of its own."""

    class WithACritic(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return outputs.loss + (self.critic(outputs.logits) - 1).square().mean()

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            self.critic_optimizer.step()
            self.critic_optimizer.zero_grad()
            return loss

    trainer = build(model, args, rows, WithACritic, **keywords)
    trainer.model_accepts_loss_kwargs = False
    torch.manual_seed(1)
    critic = torch.nn.Linear(model.config.num_labels, 1)
    trainer.critic, trainer.critic_optimizer = trainer.accelerator.prepare(
        critic, torch.optim.SGD(critic.parameters(), 0.1)
    )
    return trainer, critic
