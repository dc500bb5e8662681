"""How a loader, its explanation and its statistics look at a prompt and in a notebook."""

import copy
import pickle
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import writers as w
from torch.utils.data import Dataset, IterableDataset, RandomSampler, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import stoker
from stoker._loader.iterator import LoaderState

STEPS = [T.RandomResizedCrop(16), T.ToTensor()]


def test_the_repr_has_the_dataset_and_the_arguments_that_were_given(photos):
    assert repr(stoker.Loader(photos)) == f"Loader(Folder('{photos}', 23 samples), batch_size=1)"
    part = Subset(ImageFolder(photos, T.Compose(STEPS)), range(5))
    loader = stoker.Loader(part, 2, True, num_workers=0, distributed=(1, 2), on_error="skip")
    assert repr(loader) == (
        f"Loader(Subset of ImageFolder('{photos}', 5 samples), batch_size=2, shuffle=True, "
        "num_workers=0, transform=[RandomResizedCrop, ToTensor], distributed=(1, 2), "
        "on_error='skip')"
    )
    loader = stoker.Loader(range(4), None, sampler=RandomSampler(range(4)), device="cpu")
    assert repr(loader) == (
        "Loader(range(4 samples), batch_size=None, sampler=RandomSampler, device='cpu')"
    )


def test_the_repr_plans_nothing_loads_nothing_and_draws_nothing(monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            pytest.fail("a sample was loaded")

        def __repr__(self):
            pytest.fail("this may be slow")

    loader = stoker.Loader(Stream(), 4)
    loader.dataset.transform = "not callable"
    monkeypatch.setattr(LoaderState, "plan", lambda _: pytest.fail("it planned"))
    before = torch.get_rng_state()
    assert repr(loader) == "Loader(Stream(), batch_size=4, transform=str)"
    assert torch.equal(torch.get_rng_state(), before)
    assert "Loader object at" in repr(stoker.Loader.__new__(stoker.Loader))


def test_the_repr_has_no_secret(photos, site):
    class Own(Dataset):
        root = "https://me:hush@example.org/data?key=hush"

        def __len__(self):
            return 1

    assert "('https://example.org/data', 1 sample)" in repr(stoker.Loader(Own()))
    w.zip_of(photos, site[0] / "x.zip")
    assert f"('{site[1]}x.zip', 23 samples)" in repr(stoker.Loader(f"{site[1]}x.zip?token=hush"))


def test_a_notebook_gets_the_same_lines_and_no_markup_from_names(photos, tmp_path):
    name = "<img src=x onerror=\"alert('x')\"> &amp; $a$"
    root = shutil.copytree(photos, tmp_path / name)
    (root / "a/<b>.jpg").write_bytes(b"")
    loader = stoker.Loader(root, 8, transform=STEPS, on_error="skip")
    with pytest.warns(UserWarning, match="<b>"):
        list(loader)
    for shown in (loader.explain(), loader.stats()):
        table = ElementTree.fromstring(shown._repr_html_())
        assert {element.tag for element in table.iter()} == {"table", "tr", "th", "td", "pre"}
        lines = [line for cell in table.iter("pre") for line in cell.text.splitlines()]
        assert any(name in line for line in lines)
        assert repr(shown) == str(shown)
        for line, printed in zip(lines, str(shown).splitlines(), strict=True):
            assert printed.endswith(line)


def test_an_explanation_is_stored_as_a_plain_string(photos):
    text = stoker.Loader(photos).explain()
    assert pickle.loads(pickle.dumps(text)) == copy.deepcopy(text) == text
    assert b"stoker._loader" not in pickle.dumps(text)


def test_the_package_points_at_no_page_that_only_a_clone_has():
    pointer = re.compile(r"\bdocs/[\w/-]+\.md")
    files = Path(stoker.__file__).parent.rglob("*.py")
    assert [(f.name, found[0]) for f in files if (found := pointer.search(f.read_text()))] == []
