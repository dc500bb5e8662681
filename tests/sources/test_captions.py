"""Shards whose targets lie beside their images, and a tokenizer on those targets."""

import json

import pytest
import torch
import writers as w
from support import frozen, make_jpeg, photo_loader
from torchvision import transforms as T

import stoker
from stoker._engine.native import threads

CAPTIONS = ["a red bird", "", "naïve café " * 90, "two birds", "a bird"]
IMAGES = [make_jpeg(40 + i, 40, seed=i) for i in range(len(CAPTIONS))]


def write(path, order=("jpg", "json", "txt"), captions=CAPTIONS):
    members = []
    for key, (image, caption) in enumerate(zip(IMAGES, captions, strict=True)):
        text = caption.encode() if isinstance(caption, str) else caption
        fields = {"jpg": image, "json": json.dumps({"id": key}).encode(), "txt": text}
        members += [(f"{key}.{field}", fields[field]) for field in order]
    return w.write_tar(path, members)


@pytest.mark.parametrize(
    "order", [("jpg", "json", "txt"), ("txt", "json", "jpg"), ("json", "jpg", "txt")]
)
def test_the_threads_never_leave_the_core(order, tmp_path, monkeypatch):
    path = write(tmp_path / "x.tar", order)
    files = w.write_files(tmp_path / "files", {f"{i}.jpg": own for i, own in enumerate(IMAGES)})
    theirs, _ = next(iter(photo_loader(files, 5, shuffle=False)))
    monkeypatch.setattr(threads._Shared, "_supply", lambda *_: pytest.fail("Python got a sample"))
    images, captions = next(iter(photo_loader(stoker.open(path), 5, shuffle=False)))
    assert torch.equal(images, theirs)
    assert captions == CAPTIONS
    both = stoker.open(path, target=["txt", "json"])
    _, dicts = next(iter(photo_loader(both, 5, shuffle=False)))
    assert [(own["json"]["id"], own["txt"]) for own in dicts] == list(enumerate(CAPTIONS))


def test_a_target_may_include_the_image(tmp_path):
    source = stoker.open(write(tmp_path / "x.tar"), target="*")
    _, dicts = next(iter(photo_loader(source, 5, shuffle=False)))
    assert [own["jpg"] for own in dicts] == IMAGES


def test_a_caption_that_is_not_text_is_a_bad_sample(tmp_path):
    source = stoker.open(write(tmp_path / "x.tar", captions=[*CAPTIONS[:4], b"\xff"]))
    with pytest.raises(stoker.DataError, match=r"4.jpg \(sample 4\): its field 'txt'"):
        list(photo_loader(source))
    with pytest.warns(UserWarning, match="skipped"):
        batches = list(photo_loader(source, 5, shuffle=False, on_error="skip"))
    assert batches[0][1] == CAPTIONS[:4]
    with pytest.warns(UserWarning, match="replaced"):
        batches = list(photo_loader(source, 5, shuffle=False, on_error="replace"))
    assert batches[0][1][4] in CAPTIONS[:4]


@pytest.mark.slow
def test_a_tokenizer_gives_the_same_for_each_sample_and_for_the_batch(tmp_path):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "two", "bird", "##s"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = BertTokenizer.from_pretrained(tmp_path)

    def tokens(text):
        found = tokenizer(text, padding="max_length", max_length=8, truncation=True)
        return torch.tensor(found["input_ids"])

    source, options = stoker.open(write(tmp_path / "x.tar")), {"transform": T.CenterCrop(8)}
    whole = photo_loader(source, batch_hook=lambda b: [b[0], tokens(b[1])], **options)
    expected = frozen(whole)
    assert [2, 7, 8, 9, 3, 0, 0, 0] in [row for _, rows in expected for row in rows]
    for workers in (None, 2):
        loader = photo_loader(source, target_transform=tokens, num_workers=workers, **options)
        assert frozen(loader) == expected
