import random

from anychip.batching.step_layout import StepLayout


def test_every_row_is_in_exactly_one_piece_whatever_the_layout():
    rng = random.Random(0)
    for _ in range(500):
        layout = StepLayout(step_size=rng.randint(1, 40), micro_batch_size=rng.randint(1, 9), ranks=rng.randint(1, 8))
        rows = list(range(rng.randint(0, 100)))
        steps = list(layout.steps(rows))
        shares = [layout.micro_batches(step, rank) for step in steps for rank in range(layout.ranks)]
        assert sorted(row for share in shares for piece in share for row in piece) == rows
        assert [row for step in steps for row in step] == rows
        assert len(steps) == layout.step_count(len(rows))
        assert all(len(step) == layout.step_size for step in steps[:-1])
        assert all(len(share) <= layout.accumulation for share in shares)
        assert all(0 < len(piece) <= layout.micro_batch_size for share in shares for piece in share)


def test_full_micro_batches_are_dealt_out_in_turn():
    layout = StepLayout(step_size=8, micro_batch_size=2, ranks=2)
    assert [layout.micro_batches(range(8), rank) for rank in (0, 1)] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_512_rows_at_24_a_device_on_8_processes():
    layout = StepLayout(step_size=512, micro_batch_size=24, ranks=8)
    assert [[len(piece) for piece in layout.micro_batches(range(512), rank)] for rank in range(8)] == [[24, 24, 16]] * 8
