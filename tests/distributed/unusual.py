"""Batches that are not a table of their examples, and optimizers that are not of torch's usual kind."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from anychip import AnychipWarning, SettingError
from anychip.batching.tensors import map_tensors
from distributed import FULL, RANK, ZERO, each
from distributed.cases import case
from support import oracle
from support.faults import fits
from support.irregular import Detector, flattened, images, listing_labels
from support.optimizers import Estimating, Momentum, Thawing, Two, WithModes, with_frozen_layers
from support.tasks import CAUSAL, CLASSIFY
from support.trainers import ADAMW, build, extended

ROWS = CAUSAL.rows(17)


def llama():
    return CAUSAL.model("llama", use_cache=False)


@case(2)
def one_rank_collates_a_flattened_batch_again():
    model, expected = fits(llama(), lambda ids: RANK == 0 or ids.numel() <= 24), llama()
    trainer = build(model, extended(auto_find_batch_size=True), ROWS, data_collator=flattened)
    with pytest.warns(AnychipWarning):  # Of memory, and of a probe that does not fit in it.
        trainer.train()
        loss = trainer.evaluate(ROWS)["eval_loss"]
    oracle.train(expected, ROWS, 8)
    oracle.assert_same_weights(model, expected)
    assert loss == pytest.approx(oracle.evaluate(expected, ROWS), abs=1e-5)
    assert trainer.plan["rows per training pass"].value < 4


@case(2, dictionaries=(True,), tensors=(False,))
def each_example_keeps_its_own_labels(as_dictionaries):
    rows = images([1, 3, 2, 0, 2, 2, 2, 2, 1], as_dictionaries)
    args = extended(per_device_eval_batch_size=2, eval_do_concat_batches=False)
    batches = build(Detector(), args, data_collator=listing_labels).predict(rows).label_ids
    labels = [map_tensors(torch.Tensor.numpy, row["labels"]) for row in rows]
    np.testing.assert_equal(batches, [labels[:4], labels[4:8], labels[8:]])


def trained(kind, resume=None, **layout):
    model = CLASSIFY.model("bert")
    args = extended(**layout, save_strategy="steps", save_steps=3, per_device_train_batch_size=2, max_steps=6)
    trainer = build(model, args, CLASSIFY.rows(24), optimizers=(kind(model.parameters()), None))
    trainer.train(resume)
    return trainer


@case(2, **{kind.__name__: (kind,) for kind in (Two, WithModes, Estimating)})
def zero_1_leaves_an_optimizer_unsharded_that_needs_it(kind):
    expected = trained(kind, output_dir="plain").model
    with pytest.warns(AnychipWarning, match=f"zero_1 is not used for {kind.__name__}"):
        for resume in (None, "out/checkpoint-3"):
            oracle.assert_same_weights(trained(kind, resume, **ZERO).model, expected, 1e-6)


@case(2)
def zero_1_shards_an_unknown_optimizer_that_updates_each_weight_alone():
    trainer = trained(Momentum, **ZERO)
    assert 0 < len(trainer.optimizer.state) < len(list(trainer.model.parameters()))


@case(2)
def zero_1_shows_all_gradients_and_weights_to_the_optimizers_hooks():
    def with_hooks(weights):
        def clip(*_):
            torch.nn.utils.clip_grad_norm_(weights, 0.1)

        @torch.no_grad()
        def shrink(*_):
            torch._foreach_mul_(weights, 1 - 1e-3 * float(torch.nn.utils.get_total_norm(weights)))

        optimizer = torch.optim.SGD(weights := list(weights), 0.1)
        optimizer.register_step_pre_hook(clip)
        optimizer.register_step_post_hook(shrink)
        return optimizer

    expected = CLASSIFY.model("bert")
    oracle.train(expected, CLASSIFY.rows(24), 4, optimizer=with_hooks(expected.parameters()))
    oracle.assert_same_weights(trained(with_hooks, **ZERO).model, expected)


@case(2)
def a_sharded_model_refuses_an_optimizer_whose_shards_could_not_be_saved():
    with pytest.raises(SettingError, match="state_dict of Two"):
        trained(Two, **FULL)


@case(2, **each({"zero": ZERO, "full": FULL}))
def added_groups_are_resumed(layout):
    def final_weights(resume):
        args = extended(**ADAMW, **layout, save_strategy="steps", save_steps=2, max_steps=4)
        build(with_frozen_layers(CLASSIFY.model("bert")), args, CLASSIFY.rows(32), callbacks=[Thawing()]).train(resume)
        return load_file("out/checkpoint-4/model.safetensors")

    expected = {name: weight.clone() for name, weight in final_weights(None).items()}
    oracle.assert_same_weights(final_weights("out/checkpoint-2"), expected, 1e-7)
