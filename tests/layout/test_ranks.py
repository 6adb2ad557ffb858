"""What each launcher's variables mean. `distributed/test_launchers.py` starts real processes."""

import os

import pytest

import anychip
from anychip import AnychipWarning, BackendError, SettingError
from anychip.contracts import Processes
from anychip.layout.ranks import find_processes

pytestmark = pytest.mark.filterwarnings("error::anychip.AnychipWarning")


def variables(text):
    return dict(each.split("=") for each in text.split())


BATCH = variables("SLURM_JOB_ID=77 SLURM_NTASKS=11 SLURM_NNODES=3 SLURM_PROCID=0 SLURM_LOCALID=0")
SRUN = BATCH | variables(
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=11 SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NODELIST=gpu[03-04],big1"
)
TORCHRUN = variables("WORLD_SIZE=22 RANK=19 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_WORLD_SIZE=11 MASTER_ADDR=a")
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_SIZE=12 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
)
TASK = Processes(rank=9, size=11, local_rank=1, local_size=3)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, TASK),
        (SRUN | variables("WORLD_SIZE=11"), TASK),
        (SRUN | variables("WORLD_SIZE=11 RANK=9"), TASK),
        (SRUN | variables("PMI_SIZE=11 PMI_RANK=9"), TASK),
        (SRUN | TORCHRUN, Processes(rank=19, size=22, local_rank=1, local_size=2)),
        (SRUN | OPEN_MPI | variables("MASTER_ADDR=a"), Processes(rank=5, size=12, local_rank=1, local_size=4)),
        (
            variables("PJRT_LOCAL_PROCESS_RANK=1 PJRT_LOCAL_PROCESS_COUNT=2"),
            Processes(rank=1, size=2, local_rank=1, local_size=2),
        ),
        (BATCH, Processes()),
        (BATCH | variables("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1"), Processes()),
        (BATCH | variables("SLURM_STEP_ID=4294967290"), Processes()),
        (BATCH | variables("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=11 SLURM_PTY_PORT=4000"), Processes()),
        (variables("LORA_RANK=8 BATCH_SIZE=4"), Processes()),
    ],
)
def test_ranks(environment, expected):
    os.environ.update(environment)
    assert find_processes() == expected


@pytest.mark.parametrize(
    ("more", "host"),
    [
        ("", "gpu03"),
        ("SLURM_STEP_NODELIST=big1,gpu[03-04]", "big1"),
        ("SLURM_STEP_NODELIST=r[1,3]n[08-09]-ib", "r1n08-ib"),
        ("SLURM_STEP_TASKS_PER_NODE=11 SLURM_NODEID=0", "127.0.0.1"),
        ("MASTER_ADDR=chosen", "chosen"),
    ],
)
def test_the_tasks_of_srun_meet_on_its_first_node(more, host):
    os.environ.update(SRUN | variables(more))
    find_processes()
    assert os.environ["MASTER_ADDR"] == host


def test_each_step_of_each_job_has_its_own_port():
    ports = []
    for change in ("", "SLURM_PROCID=3", "SLURM_STEP_ID=1", "SLURM_JOB_ID=78"):
        os.environ.update(SRUN | variables(change))
        find_processes()
        ports.append(os.environ.pop("MASTER_PORT"))
    assert ports[0] == ports[1]
    assert len(set(ports)) == 3


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        (OPEN_MPI, "OMPI_COMM_WORLD_SIZE is 12"),
        (SRUN | variables("WORLD_SIZE=1"), "SLURM_STEP_NUM_TASKS is 11"),
        (variables("MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=0"), "MV2_COMM_WORLD_SIZE is 2"),
        (variables("PMIX_RANK=1"), "PMIX_RANK is 1"),
        (variables("PALS_RANKID=3"), "PALS_RANKID is 3"),
        (variables("RANK=1"), "RANK is 1"),
    ],
)
def test_processes_that_cannot_meet_are_warned_of(environment, named):
    os.environ.update(environment)
    with pytest.warns(AnychipWarning, match=f"{named}.* trains alone.*MASTER_ADDR"):
        assert find_processes() == Processes()


def test_a_torchrun_of_its_own_in_each_task_is_warned_of():
    os.environ.update(SRUN | TORCHRUN | variables("WORLD_SIZE=2 RANK=1 GROUP_WORLD_SIZE=1"))
    with pytest.warns(AnychipWarning, match="SLURM_STEP_NUM_TASKS is 11.* trains a copy"):
        assert find_processes().size == 2


@pytest.mark.parametrize("environment", [{"WORLD_SIZE": "2"}, SRUN | {"WORLD_SIZE": "2"}, TORCHRUN | {"RANK": "22"}])
def test_a_size_without_a_rank_in_it_is_refused(environment):
    os.environ.update(environment)
    with pytest.raises(SettingError, match="WORLD_SIZE is .*give each process its RANK"):
        find_processes()


def test_a_plugin_describes_its_launcher_or_stops_the_run():
    class Launcher:
        @anychip.hookimpl
        def anychip_processes(self):
            return [Processes(rank=int(os.environ["ACME_SEAT"]), size=4, local_size=1)]

    anychip.register(Launcher())
    os.environ["ACME_SEAT"] = "3"
    assert find_processes() == Processes(rank=3, size=4, local_rank=0, local_size=1)
    del os.environ["ACME_SEAT"]
    with pytest.raises(BackendError, match="rank is not known.*ACME_SEAT"):
        find_processes()
