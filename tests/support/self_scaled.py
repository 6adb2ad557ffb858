"""Subclasses of either Trainer that scale their loss for the full step, each in another way."""

from torch.nn import functional

from support.tasks import collate
from support.trainers import build


def _summed(outputs, labels):
    return functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def declared(base, model, args, examples):
    class Declared(base):
        loss_is_scaled_for_ga = True

    return build(model, args, examples, Declared)


def by_the_count(base, model, args, examples):
    class ByTheCount(base):
        loss_is_scaled_for_ga = True

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            return _summed(model(**inputs), inputs["labels"]) / num_items_in_batch * ranks

    return build(model, args, examples, ByTheCount)


def by_accumulation(base, model, args, examples):
    """It does not declare that it divides."""

    class ByAccumulation(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss / self.args.gradient_accumulation_steps

    return build(model, args, examples, ByAccumulation)


def by_the_batch_size(base, model, args, examples):
    class ByTheBatchSize(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return _summed(model(**inputs), inputs["labels"]) / 10 / self.args.per_device_train_batch_size

    return build(model, args, examples, ByTheBatchSize)


def by_the_ranks(base, model, args, examples):
    class ByTheRanks(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return _summed(model(**inputs), inputs["labels"]) / num_items_in_batch * self.accelerator.num_processes

    return build(model, args, examples, ByTheRanks)


def by_the_gathered_count(base, model, args, examples):
    class ByTheGatheredCount(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            counts = self.accelerator.gather(inputs["labels"][:, 1:].ne(-100).sum()[None])
            return _summed(model(**inputs), inputs["labels"]) / counts.float().mean()

    return build(model, args, examples, ByTheGatheredCount)


def with_a_placeholder(base, model, args, examples):
    """As earlier releases of TRL turn the stock division off."""

    class WithAPlaceholder(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss / self.current_gradient_accumulation_steps

    return build(model, args, examples, WithAPlaceholder, compute_loss_func="not None")


def without_dividing(base, model, args, examples):
    class WithoutDividing(base):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch)
            self.accelerator.backward(loss)
            return loss.detach()

    return build(model, args, examples, WithoutDividing)


def from_zero(base, model, args, examples):
    class FromZero(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss * self.state.global_step / self.args.gradient_accumulation_steps

    return build(model, args, examples, FromZero)


def collating_late(base, model, args, examples):
    """As trainers that generate do, it gets its examples as a list, and counts its calls."""

    class CollatingLate(base):
        calls = 0

        def _prepare_inputs(self, inputs):
            self.calls += 1
            return collate(inputs[:: (-1) ** self.calls][:3])

        def floating_point_ops(self, inputs):
            return 0

    return build(model, args, examples, CollatingLate, data_collator=list)


SELF_SCALED = {
    make.__name__: make
    for make in (
        declared,
        by_the_count,
        by_accumulation,
        by_the_batch_size,
        with_a_placeholder,
        without_dividing,
        from_zero,
        collating_late,
    )
}
