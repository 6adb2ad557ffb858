import os

import pytest
import torch

from anychip import AnychipError, Runtime
from anychip_cpu import backend, cores, instructions


@pytest.mark.parametrize(
    ("features", "bf16", "fp16", "automatic"),
    [
        (instructions.features_in_cpuinfo("model : x\nflags\t: avx2 f16c"), "emulated", "emulated", "fp32"),
        (instructions.features_in_cpuinfo("flags\t: avx512f avx512_bf16"), "native", "emulated", "bf16"),
        (instructions.features_in_cpuinfo("flags\t: amx_bf16 avx512_fp16"), "native", "native", "bf16"),
        (instructions.features_in_cpuinfo("Features\t: fp asimd asimdhp"), "emulated", "native", "fp16"),
        (
            instructions.features_in_sysctl("hw.optional.arm.FEAT_BF16: 0\nhw.optional.arm.FEAT_FP16: 1"),
            "emulated",
            "native",
            "fp16",
        ),
        (frozenset(), "emulated", "emulated", "fp32"),
    ],
)
def test_half_precision_follows_the_instruction_set(monkeypatch, features, bf16, fp16, automatic):
    monkeypatch.setattr(instructions, "processor_features", lambda: features)
    assert f"; {bf16}:" in Runtime(precision="bf16").plan["precision"].reason
    assert f"; {fp16}:" in Runtime(precision="fp16").plan["precision"].reason
    assert Runtime(precision="auto").precision == automatic


V1 = "sys/fs/cgroup/cpu/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "150000 100000"}, 2),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "300000 100000", "sys/fs/cgroup/a/b/cpu.max": "800000 100000"}, 3),
        ("4:cpu,cpuacct:/docker/x\n3:memory:/", {f"{V1}quota_us": "50000", f"{V1}period_us": "100000"}, 1),
        ("4:cpu,cpuacct:/", {f"{V1}quota_us": "-1", f"{V1}period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_the_cgroup_quota_is_read(tmp_path, groups, files, expected):
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota_cores(tmp_path) == expected


@pytest.fixture
def threads(monkeypatch):
    """A stand-in for a host with 8 cores, on which torch has taken them all."""
    before = torch.get_num_threads()
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.pop(name, None)
    monkeypatch.setattr(backend.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(backend.os, "cpu_count", lambda: 16)
    monkeypatch.setattr(backend.CpuBackend, "_threads_set", None)
    torch.set_num_threads(8)

    def under(affinity, quota, **options):
        monkeypatch.setattr(backend, "allowed_cores", lambda: affinity)
        monkeypatch.setattr(backend, "quota_cores", lambda: quota)
        assert Runtime(backend_options=options).plan["threads"].value == torch.get_num_threads()
        return torch.get_num_threads()

    yield under
    torch.set_num_threads(before)


def test_threads_follow_the_tightest_limit(threads):
    assert [threads(16, None), threads(4, None), threads(4, 3), threads(2, 6)] == [8, 4, 3, 2]


def test_the_users_thread_count_is_kept(threads):
    os.environ["OMP_NUM_THREADS"] = "8"
    assert threads(4, 2) == 8
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(5)
    assert threads(4, 2) == 5
    assert threads(4, 2, threads=7) == 7
    with pytest.raises(AnychipError, match="1 or more"):
        threads(4, 2, threads=0)
