import random

from anychip.batching import StepLayout


def test_every_row_is_in_exactly_one_piece_whatever_the_layout():
    rng = random.Random(0)
    for _ in range(500):
        layout = StepLayout(step_rows=rng.randint(1, 40), piece_rows=rng.randint(1, 9), processes=rng.randint(1, 8))
        rows = list(range(rng.randint(0, 100)))
        steps = list(layout.steps(rows))
        shares = [layout.pieces(step, rank) for step in steps for rank in range(layout.processes)]
        assert [row for share in shares for piece in share for row in piece] == rows
        assert len(steps) == layout.step_count(len(rows))
        assert all(len(step) == layout.step_rows for step in steps[:-1])
        assert all(len(share) <= layout.accumulation for share in shares)
        assert all(0 < len(piece) <= layout.piece_rows for share in shares for piece in share)


def test_512_rows_at_24_a_device_on_8_processes():
    layout = StepLayout(step_rows=512, piece_rows=24, processes=8)
    assert [[len(piece) for piece in layout.pieces(range(512), rank)] for rank in range(8)] == [[24, 24, 16]] * 8
