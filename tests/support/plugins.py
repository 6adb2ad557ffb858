"""Plugins for tests. Their backends are stand-ins: they have other names, and compute on the CPU."""

import os
import subprocess
import sys
import textwrap

import torch

import anychip
from anychip.contracts import Availability, Backend, BackendSpec

#: For other processes, which see the machine as it is.
ON_THE_CPU = {"ANYCHIP_BACKEND": "cpu"}


def spec(name, priority=50, available=True, **changes):
    fields = {
        "probe": lambda: Availability(available, "Found." if available else "No card. Plug one in."),
        "create": lambda context: Backend(context, torch.device("cpu")),
    }
    return BackendSpec(name=name, priority=priority, **{**fields, **changes})


def register_backend(name, **changes):
    class Plugin:
        @anychip.hookimpl
        def anychip_backends(self):
            return [spec(name, **changes)]

    anychip.register(Plugin(), name=f"{name}-plugin")


def install(folder, name, source):
    """Lay out a distribution with an entry point, as pip would."""
    info = folder / f"anychip_{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: anychip-{name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[anychip]\n{name} = anychip_{name}\n")
    (folder / f"anychip_{name}.py").write_text(textwrap.dedent(source))


def python(*arguments, check=True, **environment):
    variables = {
        name: value for name, value in {**os.environ, **ON_THE_CPU, **environment}.items() if value is not None
    }
    done = subprocess.run([sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done
