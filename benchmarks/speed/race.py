"""anychip beside its peers, each in a process of its own, taking turns on the same batches. Prints Markdown tables.

python benchmarks/speed/race.py --banking77 FOLDER --e2e FOLDER [--workloads sft tiny] [--peers stock]

It runs on the backend that anychip would choose. On an accelerator all peers use bf16, and TRL's padding_free and
Liger's kernels take part where they are installed. That part has not yet been run.
"""

import argparse
import multiprocessing
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import competitor
import torch
from events import EVENTS
from peers import PEERS
from tables import Result, markdown

#: The package that each of these peers needs, and whether it also needs an accelerator.
_NEEDS = {"fabric": ("lightning_fabric", False), "padding-free": ("flash_attn", True), "liger": ("liger_kernel", True)}


class Options(argparse.Namespace):
    def turns_of(self, event):
        return min(event.turns, self.turns or event.turns)

    def peers_of(self, event):
        ours, *rivals = filter(self._can_run, (*event.peers, *event.lesser_peers))
        return [ours, *([rival for rival in rivals if rival in (self.peers or ())] or rivals)]

    def _can_run(self, peer):
        package, needs_gpu = _NEEDS.get(peer, ("torch", False))
        return find_spec(package) is not None and (self.on_gpu or not needs_gpu)


def start(target, *args, on_gpu, until):
    """Start a process that lives until the stack is closed. Returns the pipe to it."""
    # A server that has done the imports saves seconds for each process, but an accelerator does not survive a fork.
    context = multiprocessing.get_context("spawn" if on_gpu else "forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(*args, theirs))
    process.start()
    theirs.close()
    until.callback(process.join)
    until.callback(process.kill)
    return ours


def environments(ranks):
    """What a launcher would tell each rank."""
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def take_turns(name, options):
    """Return the turns of each peer's first rank, without the warm-up."""
    event = EVENTS[name]
    with ExitStack() as until:
        pipes = {
            peer: [
                start(competitor.compete, name, peer, options, environment, on_gpu=options.on_gpu, until=until)
                for environment in environments(event.ranks)
            ]
            for peer in options.peers_of(event)
        }
        for ranks in pipes.values():
            for pipe in ranks:
                pipe.recv()
        turns = {peer: [] for peer in pipes}
        for number in range(options.turns_of(event) + 2):
            for peer in list(pipes)[:: -1 if number % 2 else 1]:
                if peer in event.lesser_peers and number > min(event.lesser_turns, options.turns_of(event)):
                    continue
                time.sleep(0.05)  # The last one's threads spin for a while.
                for pipe in pipes[peer]:
                    pipe.send(None)
                first, *_ = [pipe.recv() for pipe in pipes[peer]]
                turns[peer].append(first)
    return {peer: each[1:] for peer, each in turns.items()}


def run(name, options):
    started, event = time.perf_counter(), EVENTS[name]
    *earlier, last = (take_turns(name, options) for _ in range(event.heats))
    timed = {peer: [turn for heat in earlier for turn in Result(event, heat).timed(peer)] for peer in last}
    result = Result(event, {peer: timed[peer] + turns for peer, turns in last.items()})
    if event.checks_gradient and not options.no_gradient_check:
        with ExitStack() as until:
            pipe = start(competitor.gradient_error, name, options, on_gpu=options.on_gpu, until=until)
            result.gradient_error = pipe.recv()
    used = ", ".join(result.turns[result.ours][-1].speedups) or "none"
    print(f"{name} took {time.perf_counter() - started:.0f} s. Speed-ups in training: {used}", file=sys.stderr)
    return result


def read_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--banking77", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("--e2e", type=Path, help="a folder with devset.csv")
    usual = [name for name, event in EVENTS.items() if event.is_default]
    parser.add_argument("--workloads", nargs="+", choices=EVENTS, default=usual)
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="only these, in a workload that has any of them")
    parser.add_argument("--turns", type=int, help="at most so many timed turns")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--no-gradient-check", action="store_true")
    options = parser.parse_args(namespace=Options(on_gpu=torch.accelerator.is_available()))
    for name in options.workloads:
        if (data := EVENTS[name].data) and getattr(options, data) is None:
            parser.error(f"the workload {name} needs --{data}")
    return options


def why_left_out(event, options):
    if options.on_gpu and event.on_stand_in:
        return "the stand-in cannot take a real accelerator's place"
    if options.on_gpu and event.ranks > torch.accelerator.device_count():
        return f"it needs {event.ranks} devices"
    return None


def main():
    options, results, failed = read_options(), {}, []
    multiprocessing.set_forkserver_preload(["anychip.trainer"])
    with tempfile.TemporaryDirectory() as options.folder:
        for name in options.workloads:
            if reason := why_left_out(EVENTS[name], options):
                print(f"{name} is left out, since {reason}.", file=sys.stderr)
                continue
            try:
                results[name] = run(name, options)
            except (EOFError, ConnectionError):  # The process has printed its traceback.
                failed.append(name)
    print(markdown(results))
    if failed:
        sys.exit(f"These workloads failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
