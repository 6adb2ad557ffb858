"""The conformance kit, which checks that a backend does all that it declares. Importing this loads no torch."""

from anychip.testing.running import Result, check_backend
from anychip.testing.suite import Conformance

__all__ = ["Conformance", "Result", "check_backend"]
