"""Every row is trained on once and evaluated once, and one process writes."""

from pathlib import Path

import datasets
import pytest
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler

import anychip
from distributed import FULL, RANK, SIZE
from distributed.cases import case
from support import oracle
from support.tasks import CLASSIFY, TAG, SizedStream, Stream, collate
from support.trainers import Recording, build, extended, logged, plain

ROWS = CLASSIFY.rows(37)


def table(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset()


SOURCES = {
    "list": (lambda rows: rows, True),
    "stream": (Stream, False),
    "sized_stream": (SizedStream, False),
    "stream_in_parts": (lambda rows: SizedStream(rows[RANK::SIZE]), False),
    "split_by_node": (lambda rows: split_dataset_by_node(table(rows), RANK, SIZE), False),
}


@case(2, 4, **SOURCES)
def every_row_once(source, shuffled):
    for rows, layout in ((ROWS, {}), (ROWS[:1], FULL)):
        recording, expected = Recording(), CLASSIFY.model("bert")
        losses = oracle.train(expected, rows, 7, epochs=2, shuffle=shuffled)
        duration = {"num_train_epochs": 2} if hasattr(source(rows), "__len__") else {"max_steps": len(losses)}
        args = extended(effective_batch_size=7, per_device_eval_batch_size=3, **duration, **layout)
        trainer = build(CLASSIFY.model("bert"), args, source(rows), data_collator=recording)
        trainer.train()
        loaded = [row for theirs in trainer.runtime.collectives.all_gather_object(recording.rows) for row in theirs]
        assert sorted(loaded) == sorted([tuple(row["input_ids"]) for row in rows] * 2)
        assert logged(trainer) == pytest.approx(losses, abs=1e-5)
        output = trainer.predict(source(rows))
        torch.testing.assert_close(
            torch.tensor(output.predictions), expected(**collate(rows)).logits.detach(), atol=1e-4, rtol=0
        )
        assert output.metrics["test_loss"] == pytest.approx(oracle.evaluate(expected, rows), abs=1e-5)


@case(2)
def streams_of_very_unequal_length():
    trainer = build(CLASSIFY.model("bert"), extended(max_steps=5), Stream(ROWS[:3] if RANK == 0 else ROWS[3:]))
    trainer.train()
    in_turns = [row for pair in zip(ROWS[:3], ROWS[3:6], strict=True) for row in pair] + ROWS[6:]
    assert logged(trainer) == pytest.approx(oracle.train(CLASSIFY.model("bert"), in_turns, 8, shuffle=False), abs=1e-5)
    assert trainer.plan["training data"].value == "a stream in parts"


@case(2, plain=(False,), distributed_sampler=(True,))
def a_loader_of_the_users_own(with_sampler):
    class Own(anychip.Trainer):
        def get_train_dataloader(self):
            sampler = DistributedSampler(ROWS[:36], shuffle=False) if with_sampler else None
            return DataLoader(ROWS[:36], 4, sampler=sampler, collate_fn=collate)

    trainer = build(CLASSIFY.model("bert"), plain(), cls=Own)
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(CLASSIFY.model("bert"), ROWS[:36], 8, shuffle=False), abs=1e-5)


@case(2, data=({},), full=(FULL,))
def a_process_whose_rows_have_no_labels(layout):
    rows = TAG.rows(8)
    for row in rows[:2] + rows[6:]:
        row["labels"] = [-100] * len(row["labels"])
    trainer = build(TAG.model("bert"), extended(max_steps=2, effective_batch_size=4, **layout), Stream(rows))
    trainer.train()
    assert logged(trainer) == pytest.approx(oracle.train(TAG.model("bert"), rows, 4, shuffle=False), abs=1e-5)


@case(2)
def one_process_writes_to_rank_0s_folder_and_any_may_stop_the_run():
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = control.should_save = RANK == 1 and state.global_step == 2

    args = plain(output_dir=f"out-{RANK}", run_name=f"run-{RANK}")
    trainer = build(CLASSIFY.model("bert"), args, ROWS, callbacks=[Stop])
    assert trainer.train().global_step == 2
    assert (args.run_name, trainer.state.is_world_process_zero) == ("run-0", RANK == 0)
    trainer.runtime.collectives.barrier()  # Rank 0 gives up the folder's lock last.
    assert [str(path) for path in Path().glob("*/*")] == ["out-0/checkpoint-2"]
    trainer.accelerator.wait_for_everyone()
    if RANK == 0:  # Scripts do this, and it must not wait for the others.
        trainer.save_model("alone")
    trainer.save_model(f"by-{RANK}")
    trainer.accelerator.wait_for_everyone()
    assert (Path("by-0").exists(), Path("by-1").exists()) == (True, False)


@case(2)
def the_accelerator_facade():
    accelerator = build(CLASSIFY.model("bert"), plain()).accelerator
    assert (accelerator.num_processes, accelerator.process_index, accelerator.is_main_process) == (2, RANK, RANK == 0)
    assert accelerator.gather({"rank": torch.tensor(RANK)})["rank"].tolist() == [0, 1]
    assert accelerator.reduce(torch.tensor(RANK), "mean").item() == 0.5
    assert accelerator.pad_across_processes(torch.ones(RANK + 1), pad_index=7).tolist() == [1, 1 if RANK else 7]
    loader = accelerator.prepare(DataLoader(range(5), 2))
    assert [row for batch in loader for row in accelerator.gather_for_metrics(batch).tolist()] == [0, 1, 2, 3, 4]
