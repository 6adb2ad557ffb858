"""gloo's interface in a job on several hosts, on a made-up network."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from anychip import AnychipError, Plan
from anychip.contracts import Processes, Request
from anychip.portable import network_interface, torch_collectives

ON_TWO_HOSTS = Processes(rank=1, size=2, local_size=1)
INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ens5": "10.0.0.2"}


@pytest.fixture
def network(monkeypatch):
    def install(own=None, towards_master="10.0.0.2"):
        """`own` is the address of this host's name."""

        def getaddrinfo(host, port):
            if host is None:
                raise socket.gaierror("Name or service not known")
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]

        made_up = mock.MagicMock(spec=socket, getaddrinfo=getaddrinfo, gethostname=lambda: own)
        made_up.socket.return_value.__enter__.return_value.getsockname.return_value = (towards_master, 40000)
        addresses = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
        monkeypatch.setattr(network_interface, "socket", made_up)
        monkeypatch.setattr(network_interface.psutil, "net_if_addrs", lambda: addresses)
        os.environ.update(MASTER_ADDR="master", MASTER_PORT="29500")
        os.environ.pop("GLOO_SOCKET_IFNAME", None)

    return install


@pytest.mark.parametrize(
    ("routes", "processes", "chosen"),
    [
        ({"own": "127.0.1.1"}, ON_TWO_HOSTS, "ens5"),
        ({"own": None}, ON_TWO_HOSTS, "ens5"),
        ({"own": "10.9.9.9"}, ON_TWO_HOSTS, "ens5"),
        ({"own": "172.17.0.1"}, ON_TWO_HOSTS, None),
        ({"own": "127.0.1.1", "towards_master": "127.0.0.1"}, ON_TWO_HOSTS, None),
        ({"own": "127.0.1.1"}, Processes(size=2, local_size=2), None),
    ],
)
def test_an_interface_is_named_only_where_gloos_own_choice_cannot_work(network, routes, processes, chosen):
    network(**routes)
    network_interface.choose_interface(processes, Plan())
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


def test_the_users_interface_is_kept(network):
    network()
    os.environ["GLOO_SOCKET_IFNAME"] = "ib0"
    network_interface.choose_interface(ON_TWO_HOSTS, plan := Plan())
    assert os.environ["GLOO_SOCKET_IFNAME"] == plan["GLOO_SOCKET_IFNAME"].value == "ib0"


@pytest.mark.parametrize("transport", ["nccl", "gloo"])
def test_a_gloo_group_that_cannot_connect_names_the_variable(network, monkeypatch, transport):
    network()

    def refuse(*_, **__):
        raise RuntimeError(f"Gloo connectFullMesh failed on {os.environ['GLOO_SOCKET_IFNAME']}")

    dist = mock.Mock(init_process_group=refuse, new_subgroups_by_enumeration=refuse, get_backend=lambda: transport)
    dist.is_initialized.return_value = transport == "nccl"
    monkeypatch.setattr(torch_collectives, "dist", dist)
    monkeypatch.setattr(torch_collectives, "fresh_store", mock.Mock())
    context = mock.Mock(processes=ON_TWO_HOSTS, request=Request())
    with pytest.raises(AnychipError, match="connectFullMesh failed on ens5.*set GLOO_SOCKET_IFNAME"):
        torch_collectives.join_processes(context, transport, False, True)
