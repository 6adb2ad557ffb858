"""Turns the race's results into Markdown tables."""

from dataclasses import dataclass

from events import Event

_NAMES = {
    "speedups-on": "anychip, `speedups=True`",
    "speedups-off": "anychip, `speedups=False`",
    "stock": "The stock Trainer",
    "stock-grouped": "`group_by_length`, which changes the steps",
    "padding-free": "TRL's `padding_free`",
    "liger": "Liger's kernels",
    "accelerate": "An accelerate loop",
    "fabric": "Lightning Fabric",
    "bare": "A bare loop",
}


@dataclass
class Result:
    event: Event
    #: For each peer, ours first: the first rank's timed turns, and last its counted one, which a lesser peer lacks.
    turns: dict[str, list]
    gradient_error: float | None = None

    def __post_init__(self):
        self.ours, self.rival, *_ = self.turns

    def timed(self, peer):
        return self.turns[peer] if peer in self.event.lesser_peers else self.turns[peer][:-1]

    @property
    def timed_steps(self):
        return self.event.steps * len(self.timed(self.ours))

    def milliseconds(self, peer):
        return 1000 * sum(turn.seconds for turn in self.timed(peer)) / self.timed_steps

    def speed_over(self, peer):
        theirs = self.timed(peer)
        return _rate(self.timed(self.ours)[: len(theirs)]) / _rate(theirs)

    def speed_with_range(self, peer):
        pairs = zip(self.timed(self.ours), self.timed(peer), strict=True)
        ratios = [_rate([ours]) / _rate([theirs]) for ours, theirs in pairs]
        return f"**{self.speed_over(peer):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"

    def memory_over(self, peer):
        return self.timed(self.ours)[-1].memory / self.timed(peer)[-1].memory

    def count(self, peer, name):
        """For one step."""
        return self.turns[peer][-1].counts[name] / (1 if name == "peak_bytes" else self.event.counted)

    def counts(self, name, unit=1, digits=0):
        ours, theirs = (self.count(peer, name) / unit for peer in (self.ours, self.rival))
        return f"{ours:,.{digits}f} / {theirs:,.{digits}f}" + (f" = {ours / theirs:.2f}" if theirs else "")


def _rate(turns):
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def _table(caption, heads, rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([caption, "", lines[0], "|---" * len(heads) + "|", *lines[1:]]) if len(lines) > 1 else ""


def _timed(results):
    heads = ["Workload", "Steps", "Milliseconds a step", "Speed", "Peak memory", "Gradient error"]
    rows = [
        [
            each.event.title,
            f"{each.timed_steps:,}",
            f"{each.milliseconds(each.ours):,.1f} / {each.milliseconds('stock'):,.1f}",
            each.speed_with_range("stock"),
            f"{each.memory_over('stock'):.2f}",
            "" if each.gradient_error is None else f"{each.gradient_error:.0e}",
        ]
        for each in results
        if each.timed_steps and "stock" in each.turns
    ]
    return _table("**Timed**, anychip over the stock Trainer:", heads, rows)


def _other_peers(results):
    timed = [each for each in results if each.timed_steps and each.event.ranks == 1]
    rows = [
        [each.event.title, _NAMES[peer], f"{each.event.steps * len(each.timed(peer)):,}"]
        + [f"{ratio:.2f}" for ratio in (each.speed_over(peer), 1 / each.speed_over(peer))]
        for each in timed
        for peer in each.turns
        if peer not in (each.ours, "stock")
    ]
    return _table("**Timed**, anychip over other peers:", ["Workload", "Peer", "Steps", "Speed", "Time"], rows)


def _two_ranks(results):
    rows = []
    for name, each in results.items():
        if each.event.ranks > 1:
            unsharded, kept = results.get(name.replace("-sharded", "-replicated"), each), ""
            if unsharded is not each:
                with_shards, without = each.speed_over(each.rival), unsharded.speed_over(unsharded.rival)
                kept = f"{(with_shards - 1) / (without - 1):.0%}"
            milliseconds = f"{each.milliseconds(each.ours):,.0f} / {each.milliseconds(each.rival):,.0f}"
            rows.append(
                [each.event.title, str(each.timed_steps), milliseconds, each.speed_with_range(each.rival), kept]
            )
    caption = "**Timed**, with speed-ups over without. The gain is the speed less 1, and the batch is each rank's:"
    return _table(caption, ["Workload", "Steps", "Milliseconds a step", "Speed", "Gain kept when sharded"], rows)


def _work(results):
    heads = ["Workload", "Real tokens", "Matrix GFLOPs", "That over real tokens", "Operators", "Peak live MB"]
    rows = []
    for each in results:
        if each.event.ranks == 1 and not each.event.on_stand_in and each.rival == "stock":
            share = each.turns["stock"][-1].tokens / each.turns["stock"][-1].positions
            flops = each.count(each.ours, "flops") / each.count("stock", "flops")
            counts = each.counts("flops", 1e9, 1), f"{flops / share:.2f}", each.counts("operators")
            rows.append([each.event.title, f"{share:.2f}", *counts, each.counts("peak_bytes", 1e6)])
    return _table("**Only counted**, in a step, anychip over the stock Trainer:", heads, rows)


def _communication(results):
    heads = ["Workload", "Matrix GFLOPs", "Operators", "Collectives", "Their MB"]
    columns = [("flops", 1e9, 1), ("operators",), ("collectives",), ("collective_bytes", 1e6)]
    rows = [[each.event.title, *(each.counts(*c) for c in columns)] for each in results if each.event.ranks > 1]
    return _table("**Only counted**, in a step of the first rank, with speed-ups over without:", heads, rows)


def _waits(results):
    rows = [
        [each.event.title, _NAMES[peer], *(f"{each.count(peer, name):g}" for name in ("read", "blocking copy"))]
        for each in results
        if each.event.on_stand_in
        for peer in each.turns
    ]
    caption = "**Only counted**, in a step without a probe, on a stand-in accelerator with no non-blocking copies:"
    return _table(caption, ["Workload", "Trainer", "Reads of the device", "Blocking copies"], rows)


def markdown(results):
    """Make all tables that have a row, from the result of each event by its name."""
    every = list(results.values())
    tables = _timed(every), _other_peers(every), _two_ranks(results), _work(every), _communication(every), _waits(every)
    return "\n\n".join(filter(None, tables))
