import pytest
import torch
import torch.distributed as dist

from nmt_core.distributed import DistributedContext

NCCL_ERROR = """NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.28.9
ncclSystemError: System call (e.g. socket, malloc) or external library call failed.
Last error:
Error while creating shared memory segment /dev/shm/nccl-0 (size 9637888)"""


@pytest.fixture
def failing_backend(monkeypatch):
    def raise_error(*arguments):
        raise dist.DistBackendError(NCCL_ERROR)

    monkeypatch.setattr(dist, "is_torchelastic_launched", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", raise_error)
    monkeypatch.setattr(dist, "all_reduce", raise_error)


def test_all_reduce_error_keeps_whole_cause(failing_backend, refused):
    with refused(*NCCL_ERROR.split("\n")):
        DistributedContext(0, 2).all_reduce(torch.zeros(1))


def test_init_distributed_error_keeps_whole_cause(failing_backend, refused):
    with refused(*NCCL_ERROR.split("\n")):
        DistributedContext.init_distributed(torch.device("cpu"))
