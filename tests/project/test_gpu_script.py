"""The parts of scripts/test-gpu, with settings so small that a CPU runs them at once."""

import re
import subprocess
import sys

import pytest
import scaling
import standard
import torch
import training
from support import ROOT

import stoker


def test_scaling_doubles_the_workers_up_to_all_cores():
    assert [*map(scaling.doubling_up_to, (1, 2, 12, 16))] == [
        [1],
        [1, 2],
        [1, 2, 4, 8, 12],
        [1, 2, 4, 8, 16],
    ]


@pytest.mark.slow
def test_scaling_goes_on_if_dataloader_fails(photos, monkeypatch, capsys):
    def with_no_shared_memory(*arguments, **named):
        raise RuntimeError("unable to allocate shared memory")
        yield

    monkeypatch.setattr(scaling, "EPOCH", 23)
    monkeypatch.setattr(scaling, "BATCH_SIZE", 2)
    monkeypatch.setattr(scaling, "DataLoader", with_no_shared_memory)
    *_, row = scaling.report(standard.list_samples(photos), [1], rounds=1, seconds=0)
    assert re.fullmatch(r"\| 1 \| failed( \| [\d,]+ \(1\.00x\)){3} \| failed \|", row)
    assert "unable to allocate shared memory" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_the_training_loop_learns_under_every_loader(photos, device, monkeypatch):
    monkeypatch.setattr(training, "EPOCH", 200)
    monkeypatch.setattr(training, "WARM_UP_STEPS", 1)
    made, loaders = [], stoker.Loader

    def noted(*arguments, **named):
        made.append(loaders(*arguments, **named))
        return made[-1]

    monkeypatch.setattr(stoker, "Loader", noted)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 8), torch.nn.Flatten())
    before = model[0].weight.detach().clone()
    setting = training.Setting(torch.device(device), batch_size=4, side=8, seconds=0)
    lines = list(training.report(model, standard.list_samples(photos), setting, [2]))
    rows = [re.fullmatch(r"\| 2 \| (\w+).* \| [\d,]+ \| \d+% \|", line) for line in lines[3:]]
    assert [row[1] for row in rows] == ["DataLoader", "stoker", "stoker", "stoker"]
    assert not torch.equal(model[0].weight.cpu(), before)
    assert [loader.stats().index_hit_rate for loader in made[1:]] == [1, 0, 1]


def test_only_the_packages_that_are_missing_or_too_old_are_named():
    wanted = ["pytest>=1", "pytest>=999", "no-such-package", "no-other; python_version < '3'"]
    command = [sys.executable, ROOT / "scripts/missing-packages", *wanted]
    found = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert found == wanted[1:3]
