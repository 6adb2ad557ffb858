"""`--nproc` as on Windows, with a stand-in for a torch whose TCP stores refuse libuv."""

from pathlib import Path

import pytest

from support.plugins import python

WITHOUT_LIBUV = """
import sys
import torch.distributed as dist

real = dist.TCPStore.__init__

def refusing(self, *args, use_libuv=True, **keywords):
    if use_libuv:
        raise RuntimeError("use_libuv was requested but PyTorch was built without libuv support")
    real(self, *args, use_libuv=False, **keywords)

dist.TCPStore.__init__ = refusing
if sys.argv[1] == "launcher":
    from anychip.cli.launch import prepare_rendezvous
    from torch.distributed.run import main

    main([*prepare_rendezvous("win32"), "--nproc-per-node=2", __file__, "rank"])
else:
    import os
    from datetime import timedelta
    from anychip.contracts import Processes
    from anychip.portable.rendezvous import fresh_store

    rank = int(os.environ["RANK"])
    store = fresh_store(Processes(rank=rank, size=2), timedelta(seconds=60))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    dist.barrier()
    print("joined")
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_ranks_meet():
    Path("job.py").write_text(WITHOUT_LIBUV)
    assert python("job.py", "launcher").stdout.count("joined") == 2
