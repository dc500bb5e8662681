"""Ranks on one machine share its cores, whichever launcher has started them."""

import pytest
import torch

from stoker._base import host


@pytest.mark.parametrize(
    ("environment", "gpus", "workers"),
    [
        ({}, 8, 24),
        ({"LOCAL_WORLD_SIZE": 4, "WORLD_SIZE": 16}, 8, 6),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 3}, 0, 8),
        ({"WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1"}, 1, 6),
        ({"WORLD_SIZE": 16, "MASTER_ADDR": "node0"}, 8, 3),
        ({"WORLD_SIZE": 4, "SLURM_NTASKS": 4, "SLURM_NNODES": 2}, 8, 12),
        ({"WORLD_SIZE": 4, "SLURM_NTASKS": 4, "SLURM_CPUS_PER_TASK": 24}, 4, 24),
    ],
)
def test_the_default_share_of_24_cores(monkeypatch, environment, gpus, workers):
    monkeypatch.setattr(host.os, "environ", {k: str(v) for k, v in environment.items()})
    monkeypatch.setattr(host, "usable_cores", lambda: 24)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert host.default_workers() == workers
