import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from anychip.contracts import Processes
from anychip.portable.rendezvous import fresh_store


def join(ranks, seconds=20):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: fresh_store(Processes(rank=rank, size=3), timedelta(seconds=seconds)), ranks))


def test_each_attempt_shares_keys_of_its_own_even_after_one_that_never_met():
    torchruns = dist.TCPStore("127.0.0.1", 0, is_master=True)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(torchruns.port), TORCHELASTIC_USE_AGENT_STORE="True")
    join(range(3))[0].set("address", "old")
    with pytest.raises(RuntimeError, match="only 2 arrived"):
        join(range(2), seconds=1)
    stores = join([2, 1, 0])
    assert not any(store.check(["address"]) for store in stores)
    stores[0].set("address", "new")
    assert [store.get("address") for store in stores] == [b"new"] * 3
