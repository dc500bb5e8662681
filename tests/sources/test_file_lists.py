"""File lists, as people, spreadsheets and public datasets write them."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from support import make_jpeg, records, targets
from writers import write_files

import stoker

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

JPEG = make_jpeg(16, 16)
NAMES = ["a/one.jpg", "b/two words.JPG", "b/café.jpg"]
CSV = "path,label\na/one.jpg,2\nb/two words.JPG,0\nb/café.jpg,10\n"
BARE = CSV.partition("\n")[2]


@pytest.fixture
def listed(tmp_path):
    others = ["a/1,2.jpg", "#3.jpg", "p.jpg", "q.jpg", "r.jpg", "plain", "0.jpg", "1.jpg", "2.jpg"]
    write_files(tmp_path, dict.fromkeys([*NAMES, *others, "x y.jpg"], JPEG))

    def open_list(content, name="list.csv", **options):
        write_files(tmp_path, {name: content if isinstance(content, bytes) else content.encode()})
        return stoker.open(tmp_path / name, **options)

    return open_list


def column(name, *cells, separator="\t"):
    """Returns a list with these cells in its second column."""
    rows = [("path", name), *((f"{'pqr'[row % 3]}.jpg", cell) for row, cell in enumerate(cells))]
    return "".join(f"{path}{separator}{cell}\n" for path, cell in rows)


def batch(source):
    return next(iter(stoker.Loader(source, len(source), num_workers=0)))[1]


def names_of(source, root):
    return [source.name(row).removeprefix(f"{root}/") for row in range(len(source))]


SPELLINGS = {
    "plain": CSV,
    "no header": BARE,
    "byte-order mark": CSV.encode("utf-8-sig"),
    "mark and no header": BARE.encode("utf-8-sig"),
    "unicode text": CSV.replace(",", "\t").encode("utf-16"),
    "windows": CSV.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CSV.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CSV.replace(",", ";"),
    "tabs": BARE.replace(",", "\t"),
    "bars": CSV.replace(",", "| "),
    "colons": BARE.replace(",", ":"),
    "spaces": BARE.replace(",", "  "),
    "spaces and header": CSV.replace(",", " "),
    "blank rows": "\n,\n" + CSV.replace("\n", "\n\n,\n"),
    "title": "Birds, autumn\nExported by hand,,\n\n" + CSV,
    "long preamble": "# a note\n" * 200 + CSV,
    "title and no header": "Birds\n" + BARE,
    "title with a link": "Source,https://example.org/birds\n" + CSV,
    "title that names an image": "Labels, from one.jpg to two.jpg\n" + CSV,
    "such a title and no header": "Labels for a/one.jpg\n" + BARE,
    "such a title over spaces": "Labels for a/one.jpg\n" + BARE.replace(",", " "),
    "comments": "# made from x.jpg\n" + BARE + "#a/one.jpg,3\n// the end\n",
    "comment below the header": CSV.replace("label\n", "label\n# path, as of May\n"),
    "header in a comment": "# file width label\n" + BARE.replace(",", " 16 "),
    "code fence": f"```csv\n{CSV}```",
    "quotes": '"path","label"\n"a/one.jpg","2"\n"b/two words.JPG" , "0"\n"b/café.jpg","10"',
    "padding": CSV.replace(",", " , ").replace("\n", ",,\n"),
    "label first": "2,a/one.jpg\n0,b/two words.JPG\n10,./b/café.jpg",
    "unusual names": CSV.replace("path,label", "Foto,Art"),
    "pandas": ",file,y\n0,a/one.jpg,2\n1,b/two words.JPG,0\n0,b/café.jpg,10",
    "pandas series": CSV.replace("path,label", ",0"),
    "R": '"f" "y"\n"1" "a/one.jpg" 2\n"2" "b/two words.JPG" 0\n"3" "b/café.jpg" 10',
    "more columns": "W,Class,File Name\n7,2,a/one.jpg\n8,0,b/two words.JPG\n9,10,b/café.jpg",
    "tabs under a title": "Autumn birds\t\t\n" + CSV.replace(",", "\tx\t"),
    "macOS": unicodedata.normalize("NFD", CSV),
    "ids and spaces": "1 a/one.jpg 2\n2 b/two words.JPG 0\n3 b/café.jpg 10",
    "ids under a header": "id,path,y\n1,a/one.jpg,2\n2,b/two words.JPG,0\n3,b/café.jpg,10",
    "ids with letters": "s9,a/one.jpg,2\ns2,b/two words.JPG,0\ns5,b/café.jpg,10",
    "patients": "path,PatientID,y\na/one.jpg,x,2\nb/two words.JPG,x,0\nb/café.jpg,z,10",
    "two joined": CSV.replace("b/café", "path,label\nb/café"),
    "json lines": "\n\n# a note\n".join(
        json.dumps({"n_id": 1, "file_name": name, "y": y})
        for name, y in zip(NAMES, (2, 0, 10), strict=True)
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_samples(listed, tmp_path, spelling):
    for name in ["list.csv", "list"][: 1 if spelling == "long preamble" else 2]:
        source = listed(SPELLINGS[spelling], name)
        assert (names_of(source, tmp_path), batch(source).tolist()) == (NAMES, [2, 0, 10])


@pytest.mark.parametrize(
    "top",
    [
        "",
        "ImageId,Class\n",
        "Foto,Art\n",
        "Export 2024,\n# x\nid,label\n",
        "0,1\n",
        "Year,2024\nA,B\n",
    ],
)
def test_bare_ids_keep_their_header_out(listed, tmp_path, top):
    (tmp_path / "0.jpg").unlink()
    source = listed(top + "p,n01\nq,n02\nr,n01\n", suffix=".jpg")
    assert (source.classes, targets(source)) == (["n01", "n02"], [0, 1, 0])


@pytest.mark.parametrize(
    "content", ["id,y\n2,1\n1,1\n0,0", "1,2\n1,1\n0,0", ",y,id\n0,1,2\n1,1,1\n2,0,0"]
)
def test_labels_that_happen_to_name_files_are_labels(listed, tmp_path, content):
    source = listed(content, suffix=".jpg")
    assert (names_of(source, tmp_path), targets(source)) == (["2.jpg", "1.jpg", "0.jpg"], [1, 1, 0])


@pytest.mark.parametrize("header", ["", "path,label\n", "Foto,Art\n"])
@pytest.mark.parametrize(
    ("names", "suffix"),
    [
        (["plain", "plain", "p.jpg", "plain"], ""),
        (["lost.jpg", "p.jpg", "q.jpg", "lost.jpg"], ""),
        (["lost", "p", "q"], ".jpg"),
        (["77", "1", "2", "78"], ".jpg"),
    ],
)
def test_no_row_is_dropped(listed, tmp_path, header, names, suffix):
    source = listed(header + "".join(f"{name},cat\n" for name in names), suffix=suffix)
    assert names_of(source, tmp_path) == [name + suffix for name in names]


@pytest.mark.parametrize("top", ["V1,V2\n", "Sheet1,\n", "Year,2024\n"])
def test_a_header_with_digits_is_not_a_bare_id(listed, top):
    source = listed(top + "1,cat\n2,dog", suffix=".jpg")
    assert (source.classes, targets(source)) == (["cat", "dog"], [0, 1])


def test_a_long_list_keeps_every_row_and_line_number(listed):
    content = column("label", *range(20_000))
    source = listed(content)
    assert source.listing(range(20_000))[1] == list(range(20_000))
    with pytest.raises(stoker.DataError, match="line 20002"):
        listed(content + "p.jpg\tunknown")


@pytest.mark.slow
@pytest.mark.parametrize("separator", ",\t ")
def test_odd_rows_are_read_wherever_they_stand_in_a_long_list(listed, separator):
    rows = [f"p.jpg{separator}{row % 7}" for row in range(1200)]
    for at in (499, 500, 501, 1100):
        for odd in ("", f"#lost.jpg{separator}1", f"path{separator}label"):
            content = "\n".join([f"path{separator}label", *rows[:at], odd, *rows[at:]])
            assert listed(content).listing(range(1200))[1] == [row % 7 for row in range(1200)]


def test_a_caption_may_span_lines_anywhere_in_a_long_list(listed):
    captions = ["one\n\ntwo" if row in (498, 700) else str(row) for row in range(1200)]
    source = listed(column("caption", *(f'"{caption}"' for caption in captions)))
    assert source.listing(range(len(source)))[1] == captions


def test_row_numbers_that_name_files_too_need_a_choice(listed):
    with pytest.raises(stoker.DataError, match="image= one of 'id', 'Foto'"):
        listed("id,Foto,label\n1,p,a\n2,q,a", suffix=".jpg")


def test_odd_names(listed):
    assert targets(listed("x y 1\np 0\nq 0", suffix=".jpg")) == [1, 0, 0]
    assert targets(listed("Export 2024\n1 7\n2 7", suffix=".jpg")) == [7, 7]
    assert listed("lost.jpg sea lion\np.jpg cat\nq.jpg cat").classes == ["cat", "sea lion"]
    assert len(listed("Labels for p.jpg\np.jpg\nq.jpg")) == 2
    assert targets(listed('"a/1,2.jpg",1\n#3.jpg,2')) == [1, 2]
    assert targets(listed("a/1,2.jpg 1\n#3.jpg 2")) == [1, 2]
    assert targets(listed("a/one.jpg\na/1,2.jpg\nb/two words.JPG", target=[])) == [-1] * 3


@pytest.mark.parametrize(("encoding", "name"), [("gbk", "狗"), ("cp1251", "кот"), ("cp1252", "é")])
def test_a_code_page_has_to_be_named(listed, encoding, name):
    content = column("label", name).encode(encoding)
    with pytest.raises(stoker.DataError, match=r"list\.csv.*encoding="):
        listed(content)
    assert listed(content, encoding=encoding).classes == [name]


def test_class_names(listed):
    named = listed("p.jpg sea lion\nq.jpg None\nr.jpg sea otter")
    assert (named.classes, targets(named)) == (["None", "sea lion", "sea otter"], [1, 0, 2])
    assert listed(column("y", "café", unicodedata.normalize("NFD", "café"))).classes == ["café"]
    assert listed("sea lion p.jpg\ncat q.jpg\ncat r.jpg").classes == ["cat", "sea lion"]
    assert len(listed(column("y", "red car", "red van", "old car")).classes) == 3
    assert listed(column("y", "a", "b", "7")).classes == ["7", "a", "b"]
    assert targets(listed(column("y", "4", "x"), classes=["x", "4"])) == [1, 0]
    assert targets(listed(column("y", "cat", "Cat"), classes={"cat": 1, "Cat": 1})) == [1, 1]
    assert listed(column("y", "a, b", "a"), multi_label=False).classes == ["a", "a, b"]


@pytest.mark.parametrize("header", ["", "path class_name class_id\n"])
def test_a_class_name_with_its_number(listed, header):
    source = listed(header + "p.jpg n02 0\nq.jpg n01 1\nr.jpg n01 1")
    assert (source.classes, targets(source)) == (["n02", "n01"], [0, 1, 1])


def test_floats_stay_floats(listed):
    floats = batch(listed(column("label", "2.0", "1e1", "3")))
    assert (floats.is_floating_point(), floats.tolist()) == (True, [2, 10, 3])
    assert targets(listed(column("y", "0,5", "2", separator=";"), multi_label=False)) == [0.5, 2]
    assert np.isnan(targets(listed(column("y", "0.5", "NaN")))[1])
    labels = batch(listed(column("label", "1.0", "0.0"), classes=["a", "b"]))
    assert (labels.dtype, labels.tolist()) == (torch.int64, [1, 0])


def test_an_empty_cell_is_no_label(listed):
    with pytest.warns(UserWarning, match="1 rows have an empty label cell: line 3"):
        assert targets(listed(column("label", "4", ""))) == [4, -1]


def test_captions(listed):
    quoted = listed('file,caption\na/one.jpg,"A bird,\n""flying"""\n#3.jpg,7')
    assert batch(quoted) == ['A bird,\n"flying"', "7"]
    assert batch(listed('caption,file\n"A\nbird",p.jpg\nb,q.jpg')) == ["A\nbird", "b"]
    sentences = ["A dog runs on the grass .", "Two men, both in red, sit on a bench ."]
    assert batch(listed(column("y", *sentences).partition("\n")[2])) == sentences
    flickr = "image_name| comment_number| comment\np.jpg| 0| A dog\np.jpg| 1| A pug, asleep"
    assert batch(listed(flickr, target="comment")) == ["A dog", "A pug, asleep"]


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("last", ["plain", 'a nail of 2"'])
def test_a_stray_quote_swallows_no_rows(listed, separator, order, last):
    captions = ['"Look at this', '"Hi" he said', last]
    rows = [("path", "caption"), *zip(NAMES, captions, strict=True)]
    assert targets(listed("\n".join(separator.join(row[::order]) for row in rows))) == captions


@pytest.mark.parametrize("captions", [["a", "#sunset at sea", "# 1"], ["#a", "#b", "#c"]])
def test_a_caption_may_start_like_a_comment(listed, captions):
    rows = [f"{caption},{name}" for caption, name in zip(captions, NAMES, strict=True)]
    assert targets(listed("\n".join(["caption,path", *rows, "# the end"]))) == captions


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["a", "a c", "b c"], ["a", "b", "c"]),
        (["a a", "a a|c", "c|b"], ["a a", "b", "c"]),
        (["a", "a, c", "b,c"], ["a", "b", "c"]),
        (["['a']", "['a', 'c']", "['b' 'c']"], ["a", "b", "c"]),
        (["0", "0 2", "2 1"], ["0", "1", "2"]),
        (["1,0,0", "1,0,1", "0,1,1"], ["0", "1", "2"]),
    ],
)
def test_several_labels_in_a_cell(listed, cells, classes):
    with pytest.raises(stoker.DataError, match=r"line [23].*multi_label=True"):
        listed(column("y", *cells))
    source = listed(column("y", *cells), multi_label=True)
    rows = batch(source)
    assert (source.classes, rows.dtype) == (classes, torch.float32)
    assert rows.tolist() == [[1, 0, 0], [1, 0, 1], [0, 1, 1]]


def test_multi_hot_rows_with_options(listed):
    source = listed(column("y", "b/a", ""), multi_label="/", classes=["b", "c", "a"])
    assert batch(source).tolist() == [[1, 0, 1], [0, 0, 0]]
    lines = '{"file": "p.jpg", "labels": ["b", "a"]}\n{"file": "q.jpg"}'
    assert batch(listed(lines, "x.jsonl")) == [["b", "a"], []]
    assert batch(listed(lines, "x.jsonl", multi_label=True)).tolist() == [[1, 1], [0, 0]]


def test_a_pack_keeps_rows_of_floats(listed, tmp_path):
    content = "path,tags,x,y\np.jpg,a|b,1,\nq.jpg,b,-1,0.1"
    for name, target in {"hot": "tags", "floats": ["x", "y"]}.items():
        source = listed(content, target=target, multi_label=True)
        for _ in ("builds", "compares"):
            packed = stoker.pack(source, tmp_path / name)
            assert packed.classes == source.classes
            torch.testing.assert_close(batch(packed), batch(source), rtol=0, atol=0, equal_nan=True)
    with pytest.raises(stoker.DataError, match="other classes"):
        stoker.open(tmp_path / "hot", classes=["b", "a"])
    changed = listed(content.replace("a|b", "a"), target="tags", multi_label=True)
    with pytest.raises(FileExistsError):
        stoker.pack(changed, tmp_path / "hot")


def test_several_columns(listed):
    roboflow = "filename, cat, dog\np.jpg, 1, 0\nq.jpg, 1, 1\n"
    assert batch(listed(roboflow, target=["dog", 1])) == [{"dog": n, "cat": 1} for n in (0, 1)]
    source = listed(roboflow, target="*", multi_label=True)
    assert (source.classes, batch(source).tolist()) == (["cat", "dog"], [[1, 0], [1, 1]])
    assert targets(listed(roboflow, target=[])) == [-1, -1]


def test_a_column_that_a_split_lacks_is_all_zeros(listed):
    options = {"target": "*", "multi_label": True}
    listed("filename,cat,dog\n../p.jpg,1,0", "train/_classes.csv", **options)
    for classes in (None, ["cat", "dog"]):
        source = listed(
            "filename,dog\n../p.jpg,1", "valid/_classes.csv", classes=classes, **options
        )
        assert (source.classes, batch(source).tolist()) == (["cat", "dog"], [[0, 1]])


def test_celeba(listed):
    content = "2\nBald Male Young \np.jpg -1  1  1\nq.jpg  1 -1  1\n"
    assert targets(listed(content, target="Male")) == [1, -1]
    source = listed(content, target="*", multi_label=True)
    assert source.classes == ["Bald", "Male", "Young"]
    assert batch(source).tolist() == [[-1, 1, 1], [1, -1, 1]]


def test_chexpert(listed, tmp_path):
    content = "Path,Sex,Age,Edema,Fracture\na/one.jpg,Male,68,-1.0,\na/one.jpg,Female,7,1.0,0.0"
    source = listed(content, "a/train.csv", target=["Edema", "Fracture"], multi_label=True)
    np.testing.assert_array_equal(batch(source), [[-1, np.nan], [1, 0]])
    with pytest.raises(stoker.DataError, match="line 2, column 'Sex'"):
        listed(content, target="*", multi_label=True)


def test_food_101_and_cub(listed, tmp_path):
    write_files(tmp_path, {f"images/{name}.jpg": JPEG for name in ("pie/7", "soup/8")})
    food = listed("soup/8\npie/7\n", "meta/train.txt", suffix=".jpg", target="folder")
    cub = listed("1 soup/8.jpg\n2 pie/7.jpg\n", "images.txt", target="folder")
    for source in (food, cub):
        assert (source.classes, targets(source)) == (["pie", "soup"], [1, 0])


@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl"])
def test_what_pandas_writes(listed, form):
    frame = pd.DataFrame({"caption": ['a "b", c', "d\te\nf", "# g"], "file": NAMES})
    writers = {
        "csv": frame.to_csv,
        "tsv": lambda: frame.to_csv(sep="\t", index=False),
        "jsonl": lambda: frame.to_json(orient="records", lines=True),
    }
    assert batch(listed(writers[form](), f"x.{form}")) == list(frame.caption)


def test_ids_are_not_labels(listed):
    assert targets(listed("id,path\n7,p.jpg\n3,q.jpg")) == [-1, -1]
    assert targets(listed("path,serial,y\np.jpg,1,7\nq.jpg,2,7")) == [7, 7]
    assert targets(listed("a/one.jpg\na/1,2.jpg")) == [-1, -1]
    assert targets(listed(",path\n0,p.jpg\n1,q.jpg")) == [-1, -1]
    assert targets(listed("id,path\n7,p.jpg\n7,q.jpg", target="id")) == [7, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("path,label\n", "no rows"),
        ("Title\n\nlost.jpg,1", "'lost.jpg'.*root=.*suffix="),
        ("p.jpg,3,4", "target= one of the columns 1, 2"),
        ("path,label,class\np.jpg,a,b", "target= one of the columns 'label', 'class'"),
        ("id,path\n7,p.jpg\n7,q.jpg", "target= one of the columns 'id'"),
        ("1 p.jpg\n2 q.jpg", "target= one of the columns 0"),
        (column("y", 1, 2, 3), "target= one of the columns 'y'"),
        (column("y", 5170, 2291, 877), "target= one of the columns 'y'"),
        (column("y", "s9", "s2", "s5"), "target= one of the columns 'y'"),
        ("a/one.jpg\nb/café.jpg", "folders a, b; pass target='folder'"),
        (column("tags", "1,2", "2", separator=";"), "line 2.*multi_label=False.*decimal comma"),
        (column("y", *range(30)), "target= one of the columns 'y'"),
        ("image,mask\np.jpg,q.jpg\nr.jpg,q.jpg", "target= one of the columns 'mask'"),
        ("in,out\np.jpg,q.jpg", "image= one of 'in', 'out'"),
        ("path,label\np.jpg,1\n,2", "line 3 names no file"),
        ("path,label\np.jpg,1\nq.jpg,1\nTotal,2", "line 4 names no file"),
        ("path,label\nplain,1\nTotal,1", "line 3 names no file"),
        ("path,label\np.jpg,1\nq.jpg,cat,dog", "line 3 has more cells"),
        (column("label", "1", "2", "unknown"), "line 4.*'unknown' is a word"),
        (column("label", "1", "nan", "2"), "line 3.*'nan' is a word"),
        (column("label", "1", "1", "1", "a", "b"), "line 5.*'a' is a word"),
        (column("label", "0.5", "#N/A"), "line 3.*'#N/A' is a word"),
        (column("y", "7", "1.200", separator=";"), "line 3.*thousands separator"),
        (column("y", "1,000"), "line 2.*'1,000' may be several"),
        (column("y", "n01 1 2 8 9", "n02 0 1 5 6"), "line 2.*may be several"),
        (column("y", "a b", "b c", "c a"), "line 2.*may be several"),
        (column("y", "a", "b", "a/b"), "line 4.*multi_label='/'"),
        ("path,set,y\np.jpg,train,0\nq.jpg,val,1", "split='train' or split='val'"),
        (column("y", "cat", "Cat"), "'Cat' and 'cat'.*classes="),
        ("path,split\np.jpg,train\nq.jpg,val", "split='train' or split='val'"),
        ('{"file": "p.jpg"}\n\n{"file": }', "line 3 is not a JSON object"),
        ('{"file": "p.jpg"}\n{"y": 1}', "line 2 names no file"),
        ("url,y\nhttp://127.0.0.1/a.jpg,1\nfile:///a.jpg,1", "line 3 names no"),
    ],
)
def test_what_cannot_be_read_says_why(listed, content, message):
    with pytest.raises(stoker.DataError, match=f"list.csv.*{message}"):
        listed(content)


def test_options(listed, tmp_path):
    kaggle = "id,breed,split\none,pug,train\none,akita,val\none,pug,val"
    val = listed(kaggle, "x/y.csv", root=tmp_path / "a", suffix=".jpg", split="val")
    assert (val.classes, targets(val)) == (["akita", "pug"], [0, 1])
    assert targets(listed("p.jpg,3,4", target=2)) == [4]
    assert targets(listed("p.jpg,x", classes={"x": 5})) == [5]
    assert targets(listed("one.jpg 1", "a.txt")) == [1]
    assert names_of(listed("in,out\np.jpg,q.jpg", image="out", target=[]), tmp_path) == ["q.jpg"]
    with pytest.raises(stoker.DataError, match=r"line 3.*'2' is not the label of one of the 2"):
        listed(column("label", "1", "2"), classes=["a", "b"])


def test_the_files_on_disk_choose_the_column(listed, tmp_path):
    content = "filename,url,stored,label\nold.jpg,http://127.0.0.1/x.jpg,plain,1"
    assert names_of(listed(content), tmp_path) == ["plain"]


def test_paths_that_only_look_absolute(listed, tmp_path):
    for options in ({}, {"root": tmp_path}):
        source = listed("/a/one.jpg 0\n/b/café.jpg 1", **options)
        assert names_of(source, tmp_path) == NAMES[::2]
    assert len(records(listed(f"{tmp_path}/a/one.jpg 0", root=tmp_path / "b"))) == 1


@pytest.mark.parametrize("header", ["", "image label split\n"])
def test_spaces_between_a_label_and_a_split(listed, header):
    content = header + "a/one.jpg cat train\nb/two words.JPG dog train\nb/café.jpg dog val"
    val = listed(content, split="val")
    assert (val.classes, targets(val)) == (["cat", "dog"], [1])


@pytest.mark.parametrize("form", ["{}.csv", "birds_{}.txt", "{}/metadata.csv"])
def test_splits_opened_one_by_one_share_their_classes(listed, tmp_path, form):
    write_files(tmp_path, {form.format("test"): b"path\np.jpg\n"})
    write_files(tmp_path, {form.format("val"): b"label;path\ncat;p.jpg\nant;q.jpg\n"})
    train = listed(column("label", "cat", "bee"), form.format("train"), root=tmp_path)
    val = stoker.open(tmp_path / form.format("val"), root=tmp_path)
    assert train.classes == val.classes == ["bee", "cat", "ant"]
    assert (targets(train), targets(val)) == ([1, 0], [1, 2])


@pytest.mark.parametrize("suffix", ["", ".jpg"])
def test_the_training_images_need_not_be_there(listed, tmp_path, suffix):
    ending = "" if suffix else ".jpg"
    write_files(tmp_path, {"train.csv": f"Foto,Art\nx{ending},ant\ny{ending},cat".encode()})
    val = listed(f"Foto,Art\np{ending},cat", "val.csv", suffix=suffix)
    assert (val.classes, targets(val)) == (["ant", "cat"], [1])


@pytest.mark.parametrize(
    ("train", "val", "options", "classes", "expected"),
    [
        (["0", "2"], ["1"], {}, ["0", "1", "2"], [1]),
        (["7", "a", "b"], ["7"], {}, ["7", "a", "b"], [0]),
        (["0.5", "2"], ["1"], {}, [], [1.0]),
        (["a|b c", "d"], ["b c"], {"multi_label": True}, ["a", "b c", "d"], [[0.0, 1.0, 0.0]]),
    ],
)
def test_the_training_split_sets_the_kind_of_target(listed, train, val, options, classes, expected):
    listed(column("label", *train), "train.csv", **options)
    source = listed(column("label", *val), "val.csv", **options)
    assert (source.classes, repr(batch(source).tolist())) == (classes, repr(expected))
