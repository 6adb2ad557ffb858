"""Trains one tiny architecture with accumulation and with speed-ups, and compares each run with the oracle."""

import copy
import random
import tempfile
import warnings

import torch

import anychip
from support import architectures, oracle
from support.tasks import Stream
from support.trainers import build, extended

STEP = 6
#: The first step is short and even, so that its probe learns little. The last is uneven enough to be split by length.
LENGTHS = [12] * STEP + [30, 14, 9, 11, 22, 17] + [8, 10, 56, 9, 41, 7]
#: The error that counts as another result, as a share of the update.
TOLERANCE = 1e-4
MODES = {
    "accumulation": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": STEP // 2, "speedups": False},
    "speed-ups": {"per_device_train_batch_size": STEP, "speedups": True},
}
PACKED = "packed"
_RATE = 0.02


def cases(every_head=False):
    """Pairs of a head and a model type. Unless `every_head`, a text architecture gets one of its heads, by lot."""
    pairs = [(head, name) for head in architectures.HEADS for name in architectures.model_types(head)]
    text = [pair for pair in pairs if architectures.HEADS[pair[0]][0] == "text"]
    drawn = {random.Random(name).choice([pair for pair in text if pair[1] == name]) for _, name in text}
    return [pair for pair in pairs if every_head or pair in drawn or pair not in text]


def _weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).double()


def _by_the_oracle(model, examples, seed):
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), _RATE)
    oracle.train(model, examples, STEP, shuffle=False, optimizer=optimizer, collate=architectures.collate)
    return _weights(model)


def _by_anychip(model, examples, settings):
    """The weights, and whether anychip warned that they depend on the layout, and the plan."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = len(examples) // STEP
        args = extended(
            output_dir=folder, learning_rate=_RATE, max_steps=steps, remove_unused_columns=False, **settings
        )
        trainer = build(copy.deepcopy(model), args, Stream(examples), data_collator=architectures.collate)
        trainer.train()
    ours = [str(each.message) for each in caught if issubclass(each.category, anychip.AnychipWarning)]
    return _weights(trainer.model), any(message.startswith("The loss") for message in ours), trainer.plan


def outcomes(head, model_type):
    """For each mode "exact", "warned", "silent" or "crashed", with a detail. Or why the oracle has no answer."""
    try:
        model = architectures.tiny_model(head, model_type)
        examples = architectures.examples(head, model, LENGTHS)
        expected = _by_the_oracle(model, examples, seed=0)
        update = float((expected - _weights(model)).norm())
        # The same steps, with each one's examples in reverse, show what noise and rounding alone do.
        steps = [examples[start : start + STEP] for start in range(0, len(examples), STEP)]
        again = _by_the_oracle(model, [example for step in steps for example in reversed(step)], seed=1)
        if not float((again - expected).norm()) < update * TOLERANCE / 3:
            return "the oracle does not repeat its own result"
    except Exception as error:
        return f"it does not build or train in a plain loop ({type(error).__name__}: {str(error)[:80]!r})"
    found = {}
    for mode, settings in MODES.items():
        try:
            weights, warned, plan = _by_anychip(model, examples, settings)
        except Exception as error:
            found[mode] = ("crashed", repr(error)[:200])
            continue
        off = float((weights - expected).norm()) / update
        packing = plan["speed-up packing"] if settings["speedups"] else None
        detail = "" if packing is None else f", {PACKED}" if packing.value == "used" else f"; {packing.reason}"
        found[mode] = ("warned" if warned else "exact" if off <= TOLERANCE else "silent", f"{off:.0e}{detail}")
    return found
