"""Holds the code to what each release promised and wrote. `store.py` adds a release to `tests/stored/`."""

from support import ROOT

STORED = ROOT / "tests/stored"
#: One folder for each release, named after its version.
RELEASES = sorted(file.parent for file in STORED.glob("*/surface.json"))
