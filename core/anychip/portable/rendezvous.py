"""Gives the ranks a store that holds nothing from an earlier attempt of the job."""

import time
import uuid
from datetime import timedelta

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from anychip.contracts import Processes


def fresh_store(processes: Processes, timeout: timedelta) -> Store:
    """Connect to MASTER_ADDR, and return the keys under a new prefix. All ranks call this together.

    torchrun keeps its store over restarts, and a rank would find the addresses of the dead there. Its count of restarts
    cannot be the prefix, since each node counts only its own failures.
    """
    store, _, _ = next(rendezvous("env://", processes.rank, processes.size, timeout=timeout))
    store.set_timeout(timeout)
    if processes.rank:
        prefix = store.get(f"anychip/prefix/{store.add('anychip/tickets', 1)}").decode()
        store.add(f"{prefix}/arrived", 1)
        return PrefixStore(prefix, store)
    prefix, deadline = f"anychip/{uuid.uuid4().hex}", time.monotonic() + timeout.total_seconds()
    # A ticket is drawn only once, so those of earlier attempts can be answered too.
    answered = 0
    while (arrived := 1 + store.add(f"{prefix}/arrived", 0)) < processes.size:
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {arrived} arrived within {timeout.total_seconds():.0f} s")
        while answered < store.add("anychip/tickets", 0):
            answered += 1
            store.set(f"anychip/prefix/{answered}", prefix)
        time.sleep(0.01)
    return PrefixStore(prefix, store)
