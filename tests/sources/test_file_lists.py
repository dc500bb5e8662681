"""Lists of files, as people and spreadsheets save them."""

import gc
import unicodedata
from unittest import mock

import pytest
import torch
from support import make_jpeg, records, targets
from writers import write_files

import stoker
from stoker._sources.formats import text_saved, text_tables

NAMES = ["a/one.jpg", "b/two words.JPG", "b/café.jpg"]
CSV = "path,label\na/one.jpg,2\nb/two words.JPG,0\nb/café.jpg,10\n"
BARE = CSV.partition("\n")[2]


@pytest.fixture(params=["short", "long"])
def listed(tmp_path, monkeypatch, request):
    if request.param == "long":
        monkeypatch.setattr(text_saved, "_WORTH_SAVING", 0)
    write_files(tmp_path, dict.fromkeys([*NAMES, "a/1,2.jpg", "#3.jpg"], make_jpeg(16, 16)))

    def open_list(content, name="list.csv", **options):
        write_files(tmp_path, {name: content if isinstance(content, bytes) else content.encode()})
        return stoker.open(tmp_path / name, **options)

    return open_list


SPELLINGS = {
    "plain": CSV,
    "no header": BARE,
    "byte-order mark": CSV.encode("utf-8-sig"),
    "mark and no header": BARE.encode("utf-8-sig"),
    "unicode text": CSV.replace(",", "\t").encode("utf-16"),
    "windows": CSV.replace("\n", "\r\n").replace("/", "\\").encode("cp1252"),
    "old mac": CSV.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CSV.replace(",", ";").replace(";2", ";2,0"),
    "tabs": BARE.replace(",", "\t"),
    "spaces": BARE.replace(",", "  "),
    "spaces and header": CSV.replace(",", " "),
    "blank rows": "\n,\n" + CSV.replace("\n", "\n\n,\n"),
    "title": "Birds, autumn\nExported by hand,,\n\n" + CSV,
    "title and no header": "Birds\n" + BARE,
    "comments": "# made from x.jpg\n" + BARE + "# the end\n",
    "quotes": '"path","label"\n"a/one.jpg","2"\n"b/two words.JPG", "0"\n"b/café.jpg","10"',
    "padding": CSV.replace(",", " , ").replace("\n", ",,\n"),
    "label first": "2,a/one.jpg\n0,b/two words.JPG\n10,./b/café.jpg",
    "pandas": ",file,y\n0,a/one.jpg,2.0\n1,b/two words.JPG,0.0\n2,b/café.jpg,10.0",
    "more columns": "ID,Class,File Name\n7,2,a/one.jpg\n8,0,b/two words.JPG\n9,10,b/café.jpg",
    "tabs under a title": "Autumn birds\t\t\n" + CSV.replace(",", "\tx\t"),
    "units": CSV.replace("label\n", "label\n,-\n"),
    "numpy": "a/one.jpg 2.000e+00\nb/two words.JPG 0.000e+00\nb/café.jpg 1.000e+01",
    "macOS": unicodedata.normalize("NFD", CSV),
    "title that names an image": "Labels, from one.jpg to two.jpg\n" + CSV,
    "such a title and no header": "Labels for a/one.jpg\n" + BARE,
    "such a title over spaces": "Labels for a/one.jpg\n" + BARE.replace(",", " "),
    "ids and spaces": "1 a/one.jpg 2\n2 b/two words.JPG 0\n3 b/café.jpg 10",
    "ids under a header": "id,path,y\n1,a/one.jpg,2\n2,b/two words.JPG,0\n3,b/café.jpg,10",
    "two joined": CSV.replace("b/café", "path,label\nb/café"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["list.csv", "train"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_samples(listed, tmp_path, spelling, name):
    found = [(record.name, record.target) for record in records(listed(SPELLINGS[spelling], name))]
    assert found == [(str(tmp_path / n), y) for n, y in zip(NAMES, (2, 0, 10), strict=True)]


def test_odd_names(listed):
    assert targets(listed('"a/1,2.jpg",1\n#3.jpg,2')) == [1, 2]
    assert targets(listed("a/1,2.jpg 1\n#3.jpg 2")) == [1, 2]
    assert targets(listed("a/one.jpg\na/1,2.jpg\nb/two words.JPG")) == [-1] * 3


def test_kinds_of_target(listed):
    named = listed("a/one.jpg sea lion\n#3.jpg None\n")
    assert (named.classes, targets(named)) == (["None", "sea lion"], [1, 0])
    assert targets(listed("a/one.jpg;0,5\n#3.jpg;2")) == [0.5, 2.0]
    captioned = listed('file,caption\na/one.jpg,"A bird,\nflying"\n#3.jpg,7')
    assert next(iter(stoker.Loader(captioned, 2)))[1] == ["A bird,\nflying", "7"]
    with pytest.warns(UserWarning, match="2 rows have no label: line 2, line 3"):
        _, labels = next(iter(stoker.Loader(listed("a/one.jpg,4\n#3.jpg,\n#3.jpg,N/A"), 3)))
    assert (labels.dtype, labels.tolist()) == (torch.int64, [4, -1, -1])
    with pytest.warns(UserWarning, match="line 2: 'l' is no number"):
        assert targets(listed("a/one.jpg,4\n#3.jpg,l")) == [0, 1]
    with pytest.warns(UserWarning, match="2 class names look alike.*: Cat, cat"):
        assert targets(listed("a/one.jpg,cat\n#3.jpg,Cat\n#3.jpg,dog")) == [1, 0, 2]


def test_options(listed, tmp_path):
    kaggle = "id,breed,split\none,pug,train\none,akita,val\none,pug,val"
    val = listed(kaggle, "x/y.csv", root=tmp_path / "a", suffix=".jpg", split="val")
    assert (val.classes, targets(val)) == (["akita", "pug"], [0, 1])
    assert targets(listed("a/one.jpg,3,4", target=2)) == [4]
    assert targets(listed("a/one.jpg,x", classes={"x": 5})) == [5]
    assert targets(listed("one.jpg 1", "a.txt")) == [1]
    assert listed("a/one.jpg,猫".encode("shift_jis"), encoding="shift_jis").classes == ["猫"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("path,label\n", "no rows"),
        ("x,y\n1,2", "no name with an image's extension"),
        ("a/one.jpg,3,4", "pass target= one of the columns 1, 2"),
        ("in,out\na/one.jpg,#3.jpg", "pass image= one of the columns 'in', 'out'"),
        ("path,label\na/one.jpg,1\n,2", "line 3 names no file"),
        ("path,label\na/one.jpg,1\na/1,2.jpg,2", "line 3 has more cells"),
        ('a/one.jpg,"1,000"', "line 1: the separator in 1,000"),
        ("a/one.jpg;0,5\n#3.jpg;1.000,5", "line 2: the separator in 1.000,5"),
        ("Title\n\nlost.jpg,1", "line 3: lost.jpg is not in .* pass root="),
        ("path,split\na/one.jpg,train\n#3.jpg,val", "split='train' or split='val'"),
        ("path,label\na/one.jpg,1\n#3.jpg,1\nTotal,2", "line 4"),
    ],
)
def test_what_cannot_be_read_says_why(listed, content, message):
    with pytest.raises(stoker.DataError, match=f"list.csv.*{message}"):
        listed(content)


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("last", ["plain", 'a nail of 2"'])
def test_a_stray_quote_swallows_no_rows(listed, delimiter, order, last):
    captions = ['"Look at this', "a bird", last]
    rows = [("path", "caption"), *zip(NAMES, captions, strict=True)]
    assert targets(listed("\n".join(delimiter.join(row[::order]) for row in rows))) == captions


@pytest.mark.parametrize("captions", [["a", "#sunset at sea", "# 1"], ["#a", "#b", "#c"]])
def test_a_caption_may_start_like_a_comment(listed, captions):
    rows = [f"{caption},{name}" for caption, name in zip(captions, NAMES, strict=True)]
    assert targets(listed("\n".join(["caption,path", *rows, "# the end"]))) == captions


def test_paths_that_only_look_absolute(listed, tmp_path):
    for options in ({}, {"root": tmp_path}):
        source = listed("/a/one.jpg 0\n/b/café.jpg 1", **options)
        assert [r.name for r in records(source)] == [str(tmp_path / n) for n in NAMES[::2]]
    assert len(records(listed(f"{tmp_path}/a/one.jpg 0", root=tmp_path / "b"))) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("header", ["", "image label split\n"])
def test_spaces_between_a_label_and_a_split(listed, header):
    content = header + "a/one.jpg cat train\nb/two words.JPG dog train\nb/café.jpg dog val"
    val = listed(content, split="val")
    assert (val.classes, targets(val)) == (["cat", "dog"], [1])


def test_a_class_name_with_its_number(listed):
    source = listed("a/one.jpg n02 0\nb/café.jpg n01 1\n#3.jpg n01 1")
    assert (source.classes, targets(source)) == (["n02", "n01"], [0, 1, 1])


@pytest.mark.filterwarnings("error")
def test_ids_are_no_labels(listed, tmp_path):
    assert targets(listed("id,path\n7,a/one.jpg\n3,#3.jpg")) == [-1, -1]
    assert targets(listed("id,path\n7,a/one.jpg\n3,#3.jpg", target="id")) == [7, 3]
    assert targets(listed("id,path\n7,a/one.jpg\n7,#3.jpg")) == [7, 7]
    numbered = "".join(f"{n} a/one.jpg\n" for n in range(1, 30))
    for content in (numbered, "row,path\n" + numbered.replace(" ", ",")):
        with pytest.warns(UserWarning, match="taken for ids.*pass target=0"):
            assert targets(listed(content)) == [-1] * 29
    write_files(tmp_path, {"1 x.jpg": make_jpeg(16, 16)})
    assert records(listed("1 x.jpg 4"))[0][1:] == (4, str(tmp_path / "1 x.jpg"))


def reopened(path, **options):
    with mock.patch.object(text_tables, "parse", side_effect=AssertionError):
        return stoker.open(path, **options)


@pytest.mark.parametrize(
    ("header", "cell", "target"), [("label", "7", 7), ("y", "0.5", 0.5), ("caption", "a b", "a b")]
)
def test_a_long_list_is_parsed_once(tmp_path, header, cell, target):
    path, name = tmp_path / "list.csv", "x" * 200 + ".jpg"
    write_files(tmp_path, {name: make_jpeg(16, 16)})
    path.write_text(f"path,{header}\n" + f"{name},{cell}\n" * 6000)
    for source in (stoker.open(path), reopened(path)):
        assert (len(source), source.record(5999)[1:]) == (6000, (target, str(tmp_path / name)))
    assert gc.isenabled()


def test_a_saved_list_still_warns_and_follows_every_change(tmp_path, monkeypatch):
    monkeypatch.setattr(text_saved, "_WORTH_SAVING", 0)
    write_files(tmp_path, {"images/x.jpg": make_jpeg(16, 16)})
    (path := tmp_path / "list.txt").write_text("x.jpg cat\nx.jpg Cat")
    for opener in (stoker.open, reopened):
        with pytest.warns(UserWarning, match="class names look alike"):
            assert targets(opener(path)) == [1, 0]
    assert targets(stoker.open(path, classes={"cat": 3, "Cat": 4})) == [3, 4]

    path.write_text("1 x.jpg 5\n2 x.jpg 5")
    assert stoker.open(path).record(0)[1:] == (5, str(tmp_path / "images/x.jpg"))
    (tmp_path / "images/x.jpg").rename(tmp_path / "x.jpg")
    assert reopened(path).record(0).name == str(tmp_path / "x.jpg")
    (tmp_path / "x.jpg").rename(tmp_path / "1 x.jpg")
    assert stoker.open(path).record(0).name == str(tmp_path / "1 x.jpg")
