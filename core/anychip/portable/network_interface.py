"""Keeps gloo off the loopback interface in a job on several hosts."""

import os
import socket

import psutil

from anychip.contracts import Processes
from anychip.plan import Plan

VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_interface(processes: Processes, plan: Plan) -> None:
    """Name the interface that leads to MASTER_ADDR, if gloo would otherwise listen where no other host can reach it.

    gloo takes the address of this host's name, which many systems and containers resolve to loopback or not at all.
    """
    if processes.local_size == processes.size:
        return
    if os.environ.get(VARIABLE):
        plan.record(VARIABLE, os.environ[VARIABLE], "already set")
    elif _gloo_would_use_loopback() and (interface := _interfaces().get(_address_towards_master())):
        os.environ[VARIABLE] = interface
        plan.record(VARIABLE, interface, "it leads to MASTER_ADDR, and this host's name gives no address for others")


def _interfaces() -> dict[str, str]:
    """The interface that has each of this host's addresses, but for loopback."""
    found = psutil.net_if_addrs().items()
    return {each.address: name for name, addresses in found for each in addresses if not _is_loopback(each.address)}


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _gloo_would_use_loopback() -> bool:
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(socket.gethostname(), None)]
    except OSError:
        return True
    interfaces = _interfaces()
    return next((_is_loopback(each) for each in addresses if _is_loopback(each) or each in interfaces), True)


def _address_towards_master() -> str:
    """This host's address on the route to MASTER_ADDR, or "" if there is none."""
    try:
        family, _, _, _, address = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(address)  # For datagrams, this only looks up the route and sends nothing.
            return str(route.getsockname()[0])
    except (KeyError, OSError):
        return ""
