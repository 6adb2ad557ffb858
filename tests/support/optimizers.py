"""Optimizers that are not of torch's usual kind, and a callback that adds parameter groups."""

import torch
import transformers


class Two(torch.optim.Optimizer):
    """AdamW for matrices and SGD with momentum for the rest, with a state dict of its own."""

    def __init__(self, weights):
        weights = list(weights)
        matrices, rest = ([each for each in weights if (each.ndim == 2) == wanted] for wanted in (True, False))
        self.parts = [torch.optim.AdamW(matrices, 0.01), torch.optim.SGD(rest, 0.1, momentum=0.9)]
        super().__init__(weights, {})
        self.param_groups = [part.param_groups[0] for part in self.parts]

    def step(self, closure=None):
        for part in self.parts:
            part.step()

    def state_dict(self):
        return {str(number): part.state_dict() for number, part in enumerate(self.parts)}

    def load_state_dict(self, saved):
        for number, state in saved.items():
            self.parts[int(number)].load_state_dict(state)
        self.param_groups = [part.param_groups[0] for part in self.parts]


class Momentum(torch.optim.Optimizer):
    """Updates each weight on its own, but is of no known library."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            rate = self._rate(group, weights)
            for weight in weights:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.sub_(momentum.lerp_(weight.grad, 0.5), alpha=rate)

    def _rate(self, group, weights):
        return group["lr"]


class Normalising(Momentum):
    def _rate(self, group, weights):
        return group["lr"] / (1 + sum(float(each.grad.norm()) for each in weights))


class Estimating(Momentum):
    """Sums over all weights from the start, and uses the sum only from its fifth step."""

    def _rate(self, group, weights):
        group["steps"] = group.get("steps", 0) + 1
        group["sum"] = group.get("sum", 1.0) + sum(float(each.grad.norm()) for each in weights)
        return group["lr"] / (group["sum"] if group["steps"] >= 5 else 1)


class WithModes(Momentum):
    """Trains at one point and evaluates at another, as schedule-free optimizers do."""

    def step(self, closure=None):
        assert self.param_groups[0]["training"]
        super().step()

    def train(self):
        self._switch(True)

    def eval(self):
        self._switch(False)

    @torch.no_grad()
    def _switch(self, training):
        for group in self.param_groups:
            for weight in group["params"] if group.get("training", False) != training else ():
                weight.add_(self.state.get(weight, {}).get("momentum", 0.0), alpha=0.1 if training else -0.1)
            group["training"] = training


class Thawing(transformers.TrainerCallback):
    """Thaws a BERT's last layer at step 1 and its first at step 3, each as a new group with a rate of its own."""

    def __init__(self, when="at the step"):
        self.when, self.done = when, set()

    def on_step_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
        for step, layer in zip((3, 1), model.bert.encoder.layer, strict=True):
            is_due = {
                "at the step": state.global_step == step,
                "while frozen": state.global_step >= step and not next(layer.parameters()).requires_grad,
                "once": state.global_step >= step and step not in self.done,
            }
            if is_due[self.when]:
                self.done.add(step)
                rate = args.learning_rate / (step + 1)
                weights = list(layer.requires_grad_().parameters())
                optimizer.add_param_group({"params": weights, "lr": rate, "initial_lr": rate})
                lr_scheduler.base_lrs.append(rate)
                lr_scheduler.lr_lambdas.append(lr_scheduler.lr_lambdas[0])


def with_frozen_layers(model):
    model.bert.encoder.requires_grad_(False)
    return model
