"""Makes a run meet a fault at a chosen moment."""

import torch
import transformers


class At(transformers.TrainerCallback):
    """Calls `action` in the `event` that comes when this many steps are done."""

    def __init__(self, event, steps, action):
        def fire(args, state, control, **_):
            if state.global_step == steps:
                action()

        setattr(self, event, fire)


def fits(model, condition, error=torch.OutOfMemoryError, *, in_backward=False):
    """A stand-in for a small device: a pass whose token ids do not meet `condition` fails, part of the way through."""

    def fail(*_):
        raise error("out of memory")

    def check(module, inputs, output):
        if not condition(inputs[0]):
            output.register_hook(fail) if in_backward and output.requires_grad else fail()

    model.get_input_embeddings().register_forward_hook(check)
    return model
