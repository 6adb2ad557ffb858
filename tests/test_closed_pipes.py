import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.plugins import ON_THE_CPU

LOOP = """
import os, signal, sys, tqdm, anychip
with anychip.Runtime().catch_signals() as signals:
    for step in tqdm.trange(5, mininterval=0):
        print(step, flush=True)
        if step == 3:
            os.kill(os.getpid(), signal.SIGINT)
        if signals.received():
            open("saved", "w").write(str(step))
            signals.exit()
"""


@pytest.mark.slow
def test_a_pipe_that_breaks_before_ctrl_c_arrives_does_not_prevent_the_save():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        done = subprocess.run([sys.executable, "-c", LOOP], stdout=pipe, stderr=pipe, env=os.environ | ON_THE_CPU)
    assert (done.returncode, Path("saved").read_text()) == (130, "3")
