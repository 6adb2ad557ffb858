"""Collectives, and hand-written loops."""

import contextlib
import pickle
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from anychip import Runtime
from anychip.batching.gathering import all_gather_nested
from anychip.contracts import Collectives
from anychip.portable.host_collectives import HostCollectives
from distributed import COMBINED, LAYOUTS, RANK, SIZE, each
from distributed.cases import case
from support import oracle
from support.tasks import COMPLETE, collate


@case(2, 4)
def collectives():
    runtime = Runtime()
    group, ranks = runtime.collectives, range(SIZE)
    assert (group.rank, group.size) == (RANK, SIZE)
    assert "adopted" in runtime.plan["collectives"].reason
    for op, expected in {"sum": sum(ranks), "mean": sum(ranks) / SIZE, "max": SIZE - 1, "min": 0}.items():
        assert group.all_reduce(torch.tensor(float(RANK)), op).item() == expected
    table = torch.ones(2, 2)
    group.all_reduce(table[:, 0])
    assert table.tolist() == [[SIZE, 1], [SIZE, 1]]
    assert group.all_gather(torch.full((RANK, 2), RANK)).tolist() == [[r, r] for r in ranks for _ in range(r)]
    assert group.all_gather(torch.tensor(RANK)).tolist() == list(ranks)
    assert group.all_gather_object({"rank": RANK}) == [{"rank": r} for r in ranks]
    assert (
        group.reduce_scatter(torch.arange(5.0)).tolist() == (SIZE * torch.arange(5.0)).tensor_split(SIZE)[RANK].tolist()
    )
    assert group.reduce_scatter(torch.arange(2.0 * SIZE).view(2, -1).T + RANK, "mean").tolist() == [
        [RANK + sum(ranks) / SIZE, SIZE + RANK + sum(ranks) / SIZE]
    ]
    assert group.all_gather_even(torch.full((2, 1), RANK)).tolist() == [[r] for r in ranks for _ in range(2)]
    for_each_rank = torch.tensor([[RANK] * SIZE, list(ranks)]).T
    for send in (group.all_to_all, HostCollectives(group).all_to_all, partial(Collectives.all_to_all, group)):
        assert send(for_each_rank).tolist() == [[r, RANK] for r in ranks]
    assert group.broadcast(torch.tensor([RANK]), source=1).item() == group.broadcast_object(RANK, source=1) == 1
    assert group.split([ranks[0::2], ranks[1::2]]).all_gather_object(RANK) == list(ranks[RANK % 2 :: 2])


@case(2)
def only_weights_that_differ_are_broadcast():
    def of_rank(rank):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(500, 8), torch.nn.Linear(8, 3), torch.nn.BatchNorm1d(3))
        model[0].weight.data[321, 5] += rank
        model[2].num_batches_tracked += rank
        return model.bfloat16()

    runtime, model = Runtime(), of_rank(RANK)
    with mock.patch.object(runtime.collectives, "broadcast", wraps=runtime.collectives.broadcast) as broadcast:
        runtime.prepare(model)
    assert sum(call.args[0].numel() for call in broadcast.call_args_list) == 500 * 8 + 1
    torch.testing.assert_close(model.state_dict(), of_rank(0).state_dict(), rtol=0, atol=0)


@case(2)
def nested_data_is_gathered_without_pickling_its_tensors():
    def of_rank(rank):
        logits = torch.arange(6_000.0 * (rank + 1)).view(-1, 3).bfloat16().T
        return [{"logits": logits, "pair": (torch.tensor(rank == 1), torch.zeros(0, 2))}, *[torch.tensor([7])] * rank]

    group = Runtime().collectives
    with mock.patch.object(group, "all_gather_object", wraps=group.all_gather_object) as objects:
        gathered = all_gather_nested(of_rank(RANK), group)
    torch.testing.assert_close(gathered, [of_rank(0), of_rank(1)], rtol=0, atol=0)
    assert len(pickle.dumps(objects.call_args.args)) < 2_000


@case(2, **each(LAYOUTS))
@case(4, **each(COMBINED), exhaustive=["tensor+zero"])
def hand_written_loop(layout):
    def start(layout, seed):
        runtime, model = Runtime(**layout), COMPLETE.model("gpt2", seed=seed)
        optimizer = torch.optim.SGD(model.parameters(), oracle.LEARNING_RATE, momentum=0.9)
        return runtime, *runtime.prepare(model, optimizer, DataLoader(rows, 4, collate_fn=collate))

    rows, expected = COMPLETE.rows(9), COMPLETE.model("gpt2")
    # Rank 0's weights are the model's. The second epoch goes on from a checkpoint, in another layout.
    for epoch, how in enumerate((layout, {"zero_1": True} if "zero_1" not in layout else {"fully_shard": True})):
        runtime, model, optimizer, loader = start(how, seed=RANK + epoch)
        if epoch:
            runtime.load("saved", model, optimizer)
        seen = []
        for batch in loader:
            runtime.backward(model(**batch).loss, items=batch["labels"][:, 1:].ne(-100).sum())
            runtime.step(optimizer, max_grad_norm=1.0)
            seen += runtime.gather_rows(batch["input_ids"][:, :3]).tolist()
        runtime.save("saved", model, optimizer)
        assert seen == [row["input_ids"][:3] for row in rows]
    momentum = torch.optim.SGD(expected.parameters(), oracle.LEARNING_RATE, momentum=0.9)
    oracle.train(expected, rows, 4, epochs=2, shuffle=False, max_norm=1.0, optimizer=momentum)
    oracle.assert_same_weights(type(expected).from_pretrained("saved"), expected)


@case(2)
def accumulating_by_hand_reduces_once():
    runtime, calls = Runtime(), []
    model = runtime.prepare(torch.nn.Linear(1, 1, bias=False))
    model.register_comm_hook(dist.group.WORLD, lambda group, bucket: calls.append(1) or allreduce_hook(group, bucket))
    for context in (runtime.no_sync(), contextlib.nullcontext()):
        with context:
            runtime.backward(model(torch.tensor([RANK + 1.0])).sum())
    assert (calls, model.module.weight.grad.item()) == ([1], 3.0)
