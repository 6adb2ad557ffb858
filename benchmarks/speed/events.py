"""The race's events: which workload each trains, for how long, and against whom."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import workloads


@dataclass(frozen=True)
class Event:
    title: str
    load: Callable
    #: The option that names the folder of its data.
    data: str | None = None
    #: The first is ours, and is compared with the others.
    peers: tuple[str, ...] = ("anychip", "stock")
    #: The steps that hold the set-up and the probes, which are neither timed nor counted.
    warm_up: int = 2
    #: The timed turns, and the steps of each.
    turns: int = 0
    steps: int = 0
    #: How often the turns are taken by new processes, since one process can be 5% quicker than the next.
    heats: int = 1
    #: The steps whose work is counted. They follow the timed ones, since counting is slow.
    counted: int = 1
    #: Further peers, which leave after so many timed turns.
    lesser_peers: tuple[str, ...] = ()
    lesser_turns: int = 2
    checks_gradient: bool = False
    ranks: int = 1
    #: For the arguments of every peer.
    settings: dict = field(default_factory=dict)
    #: It runs on the tests' stand-in for an accelerator, which notes each time that the host would wait.
    on_stand_in: bool = False
    #: If not, it runs only when it is named.
    is_default: bool = True


def _trained(title, load, data, steps, turns=5, **more):
    return Event(title, load, data, turns=turns, steps=steps, checks_gradient=True, **more)


def _on_two_ranks(name, title, load, data, **more):
    event = partial(Event, load=load, data=data, peers=("anychip", "speedups-off"), turns=8, ranks=2, **more)
    return {
        f"{name}-replicated": event(f"{title}, two ranks"),
        f"{name}-sharded": event(f"{title}, two ranks, fully sharded", settings={"fully_shard": True}),
    }


def _on_stand_in(title, family, accumulation=1):
    load = partial(workloads.padded, family=family, accumulation=accumulation)
    # The warm-up is long, since an early step with new widths repeats a probe, which reads each gradient.
    return Event(title, load, peers=("speedups-on", "speedups-off", "stock"), warm_up=8, counted=4, on_stand_in=True)


_LOOPS = ("accelerate", "fabric", "bare")
_BANKING, _E2E = "all-MiniLM-L6-v2 on Banking77, batch 32", "distilgpt2 on E2E, batch 8"
EVENTS = {
    "classifier": _trained(_BANKING, workloads.classifier, "banking77", 6, lesser_peers=("stock-grouped", *_LOOPS)),
    "completion": _trained(f"{_E2E}, loss on the completion", workloads.completion, "e2e", 2, lesser_peers=("bare",)),
    "blocks": _trained("distilgpt2 on 4 blocks of 128 tokens, all labelled", workloads.blocks, "e2e", 1, turns=4),
    "sft": _trained(
        "TRL's `SFTTrainer`, LoRA, SmolLM2-135M on E2E, batch 4",
        workloads.sft,
        "e2e",
        2,
        peers=("anychip", "stock", "padding-free", "liger"),
    ),
    "seq2seq": _trained("`Seq2SeqTrainer`, flan-t5-small on E2E, batch 8", workloads.seq2seq, "e2e", 2),
    "embedding": _trained(f"sentence-transformers, {_BANKING}", workloads.embedding, "banking77", 5),
    "evaluation": Event(
        "Predicting Banking77's test set, batch 32", workloads.evaluation, "banking77", turns=5, steps=18
    ),
    "tiny": Event("A tiny BERT", workloads.tiny, peers=("anychip", "stock", *_LOOPS), turns=12, steps=25, heats=12),
    **_on_two_ranks("classifier", _BANKING, workloads.classifier, "banking77", steps=3),
    **_on_two_ranks("completion", _E2E, workloads.completion, "e2e", steps=1, is_default=False),
    "half": Event("bf16 weights, LoRA, SmolLM2-135M on Banking77, batch 16", workloads.half, "banking77", warm_up=1),
    "long": Event("Vocabulary 128k, length 2,048, LoRA, 8 layers of width 512", workloads.long, warm_up=1),
    "reads-bert": _on_stand_in("BERT", "bert"),
    "reads-llama": _on_stand_in("Llama", "llama"),
    "reads-accumulated": _on_stand_in("Llama, accumulation 4", "llama", 4),
}
