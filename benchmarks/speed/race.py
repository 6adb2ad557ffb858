"""anychip's Trainer beside its peers, each in a process of its own, taking turns on the same batches.

python benchmarks/speed/race.py --banking77 FOLDER --e2e FOLDER [--workloads classifier tiny] [--peers stock]

It runs on the backend that anychip would choose. Set ANYCHIP_SPEEDUPS=1 for one where they are not the default.
"""

import argparse
import multiprocessing
import resource
import time
import warnings
from pathlib import Path

#: For each workload: the steps of a turn, the timed turns, and the peers that it is worth running.
PLANS = {
    "classifier": (10, 5, ["stock", "stock-grouped", "accelerate", "fabric", "bare"]),
    "completion": (3, 5, ["stock", "accelerate", "fabric", "bare"]),
    "blocks": (2, 5, ["stock"]),
    "evaluation": (19, 5, ["stock"]),
    "tiny": (25, 60, ["stock", "accelerate", "fabric", "bare"]),
}
WARM_UP = 2


def load(name, options):
    import transformers
    import workloads

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(42)
    return getattr(workloads, name)(options)


def compete(name, peer, options, pipe):
    """Sends the seconds and the real tokens of each turn, and the peak memory so far."""
    import torch
    from peers import PEERS

    workload, (steps, turns, _), tokens, done = load(name, options), PLANS[name], [], 0
    collate = workload.collate
    workload.collate = lambda rows: tokens.append(sum(len(row["input_ids"]) for row in rows)) or collate(rows)

    def after_step():
        nonlocal done, started
        done += 1
        if (done - WARM_UP) % steps == 0 and done >= WARM_UP:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            pipe.send((seconds, sum(tokens[max(0, done - steps) : done]), peak))
            pipe.recv()
            started = time.perf_counter()

    pipe.recv()
    started = time.perf_counter()
    PEERS[peer](workload, 0 if name == "evaluation" else WARM_UP + steps * turns, after_step)


def race(name, options):
    context, (steps, turns, rivals) = multiprocessing.get_context("spawn"), PLANS[name]
    pipes, processes = {}, []
    for peer in ("anychip", *(rival for rival in rivals if rival in (options.peers or rivals))):
        pipes[peer], theirs = context.Pipe()
        processes.append(context.Process(target=compete, args=(name, peer, options, theirs)))
        processes[-1].start()
        theirs.close()
    results = {peer: [] for peer in pipes}
    for turn in range(1 + turns):
        for peer in list(pipes)[:: -1 if turn % 2 else 1]:
            time.sleep(0.05)  # The last one's threads spin for a while.
            pipes[peer].send(None)
            results[peer].append(pipes[peer].recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(None)
        process.join()

    print(f"\n{name}, {steps * turns} steps: anychip's real tokens a second and peak memory, over each peer's")
    ours = results["anychip"][1:]
    for peer, (_, *theirs) in results.items():
        ratios = [rate([mine]) / rate([other]) for mine, other in zip(ours, theirs, strict=True)]
        print(
            f"  {peer:<14}{1000 * sum(each[0] for each in theirs) / steps / turns:8.1f} ms a step  "
            f"{rate(ours) / rate(theirs):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f} by turn)  "
            f"memory {ours[-1][2] / theirs[-1][2]:.2f}x",
            flush=True,
        )


def rate(turns):
    return sum(tokens for _, tokens, _ in turns) / sum(seconds for seconds, _, _ in turns)


def gradient_error(name, options):
    """Of one real step with the speed-ups against the same without, in fp32 and with dropout off."""
    import torch
    from peers import PEERS
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    gradients = []
    for speedups in (True, False):
        workload = load(name, options)
        for module in workload.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

        def keep(optimizer, *_):
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            gradients.append(torch.cat([weight.grad.flatten().cpu() for weight in weights if weight.grad is not None]))

        with register_optimizer_step_pre_hook(keep):
            PEERS["anychip"](workload, 1, lambda: None, speedups=speedups, max_grad_norm=0.0)
    fast, plain = (each.double() for each in gradients)
    print(f"  relative gradient error {(fast - plain).norm() / plain.norm():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--banking77", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("--e2e", type=Path, help="a folder with devset.csv")
    parser.add_argument("--workloads", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--peers", nargs="+", choices=PLANS["classifier"][2])
    options = parser.parse_args()
    needs = {"classifier": "banking77", "evaluation": "banking77", "completion": "e2e", "blocks": "e2e"}
    for name in options.workloads:
        if name in needs and getattr(options, needs[name]) is None:
            parser.error(f"the workload {name} needs --{needs[name]}")
    for name in options.workloads:
        race(name, options)
        if name in ("classifier", "completion", "blocks"):
            # Apart, since a later process would inherit this one's peak memory.
            checker = multiprocessing.get_context("spawn").Process(target=gradient_error, args=(name, options))
            checker.start()
            checker.join()


if __name__ == "__main__":
    main()
