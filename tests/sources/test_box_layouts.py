"""Images that each have a file of boxes: VOC's XML, or YOLO's text."""

import numpy as np
import pytest
import torch
from annotated_data import voc_xml, write_voc, write_yolo
from PIL import Image
from pycocotools import mask as coco_masks
from support import encode, make_jpeg, noise, plain, targets
from torchvision import datasets
from torchvision.transforms import v2
from writers import tar_of, write_files, zip_of

import stoker
from stoker._sources.annotated import label_tables

JPEG = make_jpeg(80, 40)
XML = voc_xml((80, 40), [("mug", (1, 2, 30, 40), False)])
YOLO_BOXES = [[30, 10, 50, 30], [0, 0, 20, 20]]
ROWS = "1 0.5 0.5 0.25 0.5\n0 0.125 0.25 0.25 0.5\n"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def boxes(source):
    return [target["boxes"].tolist() for target in targets(source)]


def with_xml(root, xml):
    return write_files(root, {"JPEGImages/a.jpg": JPEG, "Annotations/a.xml": xml})


def with_rows(root, rows, config="names: [cat, dog]", image=JPEG):
    rows = rows.encode() if isinstance(rows, str) else rows
    files = {"images/a.jpg": image, "labels/a.txt": rows}
    return write_files(root, files | ({"data.yaml": config.encode()} if config else {}))


@pytest.mark.parametrize("split", ["train", "val"])
def test_voc_equals_torchvision(tmp_path, split):
    year = write_voc(tmp_path / "data")
    theirs = datasets.VOCDetection(tmp_path / "data", image_set=split)
    theirs = datasets.wrap_dataset_for_transforms_v2(theirs, target_keys="all")
    for path in (year, zip_of(tmp_path / "data", tmp_path / "voc.zip")):
        ours = stoker.open(path, split=split, task="detection")
        for (image, target), (expected_image, expected) in zip(ours, theirs, strict=True):
            assert np.array_equal(image, expected_image)
            assert target["boxes"].canvas_size == expected["boxes"].canvas_size
            assert torch.equal(target["boxes"], expected["boxes"].float())
            assert torch.equal(target["labels"], expected["labels"])
            objects = expected["annotation"]["object"]
            assert target["difficult"].tolist() == [int(each["difficult"]) for each in objects]


def test_a_dropped_box_takes_its_difficult_flag_along(tmp_path):
    objects = [("cat", (60, 5, 70, 15), False), ("dog", (1, 1, 20, 20), True)]
    steps = [v2.Pad((0, 0, -40, 0)), v2.SanitizeBoundingBoxes()]
    loader = stoker.Loader(with_xml(tmp_path, voc_xml((80, 40), objects)), transform=steps)
    _, (target,) = loader.batch_at(0, 0)
    assert (target["labels"].tolist(), target["difficult"].tolist()) == ([12], [1])


def test_all_splits_of_xml_beside_the_images_have_the_same_labels(tmp_path):
    pen = XML.replace(b"mug", b"pen")
    files = {"train/a.xml": XML, "train/b.xml": pen, "valid/c.xml": pen}
    root = write_files(tmp_path, files | {name[:-3] + "jpg": JPEG for name in files})
    for source in (stoker.open(root, split="val"), stoker.open(root / "valid")):
        assert source.classes == ["__background__", "mug", "pen"]
        assert source[0][1]["labels"].tolist() == [2]
    assert stoker.open(root, split="val", classes=["pen", "mug"])[0][1]["labels"].tolist() == [0]


def test_class_folders_with_xml_files_stay_classes(tmp_path):
    files = {"cat/a.jpg": JPEG, "cat/a.xml": XML, "dog/a.jpg": JPEG, "dog/a.xml": XML}
    assert targets(stoker.open(write_files(tmp_path, files))) == [0, 1]


@pytest.mark.parametrize(
    "xml",
    [
        b"\xef\xbb\xbf" + XML.replace(b"\n", b"\r\n"),
        b'\n<?xml version="1.0" encoding="utf-8"?>\n' + XML,
        XML.decode().encode("utf-16"),
        XML.replace(b">mug<", b">\n mug <").replace(b">30<", b"> 30.0 <"),
        XML.replace(b">80<", b">0<"),
        voc_xml((80, 40), [("mug", (30, 40, 1, 2), False)]),
    ],
    ids=["Windows", "blank line", "UTF-16", "blanks", "no size", "drawn backwards"],
)
def test_xml_as_tools_save_it(tmp_path, xml):
    source = stoker.open(with_xml(tmp_path, xml))
    found = source[0][1]["boxes"]
    assert (found.tolist(), found.canvas_size) == ([[1, 2, 30, 40]], (40, 80))
    assert source.classes == ["__background__", "mug"]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (XML[:-20], "line 3"),
        (b"", "no element found"),
        (b"<html/>", "expected VOC's <annotation>"),
        (XML.replace(b">30<", b">nan<"), "object 1: its <xmax> is 'nan'"),
        (XML.replace(b"mug", b""), "object 1 has no <name>"),
        (b'<!DOCTYPE a [<!ENTITY b "mug">]>' + XML, "Entities"),
    ],
    ids=["cut off", "empty", "HTML", "NaN", "no name", "entity"],
)
def test_bad_xml_is_named(tmp_path, xml, message):
    with pytest.raises(stoker.DataError, match=rf"Annotations/a\.xml: .*{message}"):
        stoker.open(with_xml(tmp_path, xml))


def test_an_image_without_xml_is_kept_on_request(tmp_path):
    root = write_files(with_xml(tmp_path, XML), {"JPEGImages/b.jpg": JPEG})
    with pytest.raises(stoker.DataError, match=r"b\.jpg has no XML file.*Annotations/b\.xml"):
        stoker.open(root)
    assert boxes(stoker.open(root, keep_unlabelled=True)) == [[[1, 2, 30, 40]], []]


def check_yolo(source, split):
    names = [source.name(i).rpartition("/")[2] for i in range(len(source))]
    assert names == [f"{split}_{name}.jpg" for name in "abc"]
    assert boxes(source) == [YOLO_BOXES, [], []]
    assert (source[0][1]["labels"].tolist(), source.classes) == ([1, 0], ["cat", "dog"])


@pytest.mark.parametrize(
    ("config", "images", "annotations"),
    [
        (None, "images/{}", "labels/{}"),
        ("path: ../datasets/pets\ntrain: images/train\nval: images/val", "images/{}", "labels/{}"),
        (
            "train: ../train/images\nval: ../val/images\ntest: ../test/images",
            "{}/images",
            "{}/labels",
        ),
        ("train: /content/pets/train/images\nval: C:\\pets\\val\\images", "{}/images", "{}/labels"),
        ("train: [train]\nval: ./val/", "{}", "{}"),
        ("download: import sys; sys.exit()", "images/{}", "labels/{}"),
    ],
    ids=["plain", "Ultralytics", "Roboflow", "other machines", "beside", "only names"],
)
def test_yolos_splits(tmp_path, config, images, annotations):
    config = config and f"{config}\n\nnc: 2\nnames: ['cat', 'dog']\n"
    root = write_yolo(tmp_path / "data", config, images, annotations)
    for path in (root, root / "data.yaml", zip_of(root, tmp_path / "x.zip")):
        check_yolo(stoker.open(path, split="train"), "train")
        check_yolo(stoker.open(path, split="valid"), "val")
        with pytest.raises(stoker.DataError, match="pass split='train' or split='val'"):
            stoker.open(path)


def test_yolos_config_may_lie_elsewhere_and_name_lists(tmp_path):
    root = write_yolo(tmp_path / "pets")
    lines = [f"./images/val/val_{name}.jpg\r\n" for name in "abc"]
    (root / "fold.txt").write_text("".join(lines))
    (config := tmp_path / "configs/pets.yml").parent.mkdir()
    config.write_text(f"path: {root}\ntrain: images/train\nval: fold.txt\nnames: [cat, dog]")
    check_yolo(stoker.open(config, split="val"), "val")
    check_yolo(stoker.open(tar_of(root, tmp_path / "x.tar"), split="val"), "val")
    (root / "images/val/val_b.jpg").unlink()
    with pytest.raises(stoker.DataError, match=r"fold\.txt: line 2 names .*val_b\.jpg"):
        stoker.open(config, split="val")


def test_yolos_folders_may_have_any_names(tmp_path):
    files = {f"{name}/a.jpg": JPEG for name in ("day", "night")}
    root = write_files(tmp_path, files | {"data.yaml": b"train: day\nval: night\nnames: [a, b]"})
    assert targets(stoker.open(root)) == [0, 1]
    write_files(root, {"day/a.txt": b"", "night/a.txt": ROWS.encode()})
    assert boxes(stoker.open(root, split="val")) == [YOLO_BOXES]
    (root / "train.yaml").write_text("learning_rate: 0.1")
    with pytest.raises(stoker.DataError, match=r"train\.yaml: expected YOLO's keys"):
        stoker.open(root / "train.yaml")


def test_one_split_of_an_export_gets_the_names(tmp_path):
    root = write_yolo(tmp_path, "val: ../val/images\nnames: [cat, dog]", "{}/images", "{}/labels")
    check_yolo(stoker.open(root / "val"), "val")


def test_data_yaml_as_editors_save_it(tmp_path):
    root, text = with_rows(tmp_path, ROWS), "# Pets\nnames:\n  0: cat\n  1: dog  # or wolf\n"
    for encoding, ending in [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
        (root / "data.yaml").write_text(text, encoding, newline=ending)
        assert stoker.open(root).classes == ["cat", "dog"]
    (root / "data.yaml").write_text(text.replace("  0", "\t0"))
    with pytest.raises(stoker.DataError, match=r"data\.yaml: line 3 is not YAML"):
        stoker.open(root)


def test_class_names_stay_text(tmp_path):
    assert stoker.open(with_rows(tmp_path, ROWS, "names: [no, 007]")).classes == ["no", "007"]
    (tmp_path / "data.yaml").unlink()
    assert stoker.open(tmp_path).classes == ["0", "1"]
    (tmp_path / "labels/classes.txt").write_bytes(b"\xef\xbb\xbfcat\r\nhot dog \r\n\r\n")
    assert stoker.open(tmp_path).classes == ["cat", "hot dog"]


@pytest.mark.parametrize(
    "rows",
    [
        "\ufeff" + ROWS.replace("\n", " \r\n\r\n"),
        ROWS.encode("utf-16"),
        ROWS.replace(" ", "\t").strip(),
        ROWS.replace(".", ","),
        ROWS.replace(" ", ","),
        "1.0 5e-1 .5 .25 .5\n0.0 0.125 0.25 0.25 0.5",
        "1 0.375 0.25 0.625 0.5 0.5 0.75\n0 0.125 0.25 0.25 0.5",
        "1 .375 .25 .625 .25 .625 .75 .375 .75\n0 0 0 .25 0 0 .5",
    ],
    ids=["Windows", "UTF-16", "tabs", "decimal commas", "commas", "floats", "mixed", "polygons"],
)
def test_rows_as_tools_save_them(tmp_path, rows):
    source = stoker.open(with_rows(tmp_path, rows))
    assert (boxes(source), source[0][1]["labels"].tolist()) == ([YOLO_BOXES], [1, 0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("cat 0.5 0.5 0.1 0.1", "is not a class's number"),
        ("2 0.5 0.5 0.1 0.1", "has class 2, and the 2 classes count from 0"),
        ("-1 0.5 0.5 0.1 0.1", "starts with -1"),
        ("0 40 20 10 10", "has a coordinate that is no fraction"),
        ("0 0.5 0.5 nan 0.1", "has a coordinate that is no fraction"),
        ("0 0.5 0.5 -0.1 0.1", "has a negative size"),
        ("0 0.5 0.5 0.1", "has 4 numbers"),
        ("0 0.5 0.5 0.1 0.1 0.93", "has 6 numbers"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(stoker.DataError, match=rf"labels/a\.txt: line 3 {message}"):
        stoker.open(with_rows(tmp_path, ROWS + row))


def test_polygons_become_masks_on_request(tmp_path):
    root = with_rows(tmp_path, "1 0.375 0.25 0.625 0.5 0.5 0.75", config=None)
    with pytest.raises(stoker.DataError, match="For polygons, pass masks=True"):
        stoker.open(root)
    write_files(root, {"images/b.jpg": JPEG})
    source = stoker.open(root, masks=True)
    expected = coco_masks.frPyObjects([[30, 10, 50, 20, 40, 30]], 40, 80)[0]
    _, (first, second) = stoker.Loader(source, 2, transform=v2.RandomVerticalFlip(1)).batch_at(0, 0)
    found = coco_masks.encode(np.asfortranarray(first["masks"][0].flip(0)))
    assert (found, second["masks"].shape) == (expected, (0, 40, 80))


def test_keypoints_are_no_polygons(tmp_path):
    row = "0 0.5 0.5 0.25 0.5 0.5 0.25 2 0 0 0"
    root = with_rows(tmp_path, row, "kpt_shape: [2, 3]\nnames: [person]")
    assert boxes(stoker.open(root)) == [YOLO_BOXES[:1]]
    target = stoker.open(root, keypoints=True)[0][1]
    assert target["keypoints"].tolist() == [[[40, 10], [0, 0]]]
    assert target["visibility"].tolist() == [[2, 0]]


def test_yolos_fractions_are_of_the_upright_image(tmp_path):
    exif, upright = Image.Exif(), noise(80, 40)
    exif[0x0112] = 6
    stored = encode(np.rot90(upright).copy(), "PNG", exif=exif)
    source = stoker.open(with_rows(tmp_path, ROWS, image=stored))
    (image,), (target,) = stoker.Loader(source, transform=v2.PILToTensor()).batch_at(0, 0)
    assert np.array_equal(image.permute(1, 2, 0), upright)
    assert [target["boxes"].tolist()] == boxes(source) == [YOLO_BOXES]


def test_the_ssd_recipe_gives_the_same_for_yolo_and_voc(tmp_path):
    objects = [(name, box, False) for name, box in zip(["dog", "cat"], YOLO_BOXES, strict=True)]
    voc = stoker.open(
        with_xml(tmp_path / "voc", voc_xml((80, 40), objects)), classes=["cat", "dog"]
    )
    steps = [v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes(), v2.ToImage()]
    found = []
    for source in (voc, stoker.open(with_rows(tmp_path / "yolo", ROWS))):
        loader = stoker.Loader(stoker.repeat(source, 8), 8, transform=steps, seed=0)
        assert ": Python" not in loader.explain()
        images, each = loader.batch_at(0, 0)
        found.append(plain([images, [(target["boxes"], target["labels"]) for target in each]]))
    assert found[0] == found[1]


def test_saved_labels_follow_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr(label_tables, "_WORTH_SAVING", 1)
    for rows, expected in [(ROWS, YOLO_BOXES), (ROWS[:19], YOLO_BOXES[:1])]:
        root = with_rows(tmp_path / "yolo", rows)
        assert boxes(stoker.open(root)) == boxes(stoker.open(root)) == [expected]
    root = with_xml(tmp_path / "voc", XML)
    assert plain(targets(stoker.open(root))) == plain(targets(stoker.open(root)))


@pytest.mark.parametrize(
    ("start", "encoding", "name"),
    [
        ('<?xml version="1.0" encoding="GBK"?>', "gbk", "杯子"),
        ('\n<?xml version="1.0" encoding="utf-8"?>', "utf-8-sig", "杯子"),
        ('<?xml version="1.0" encoding="UTF-16"?>', "utf-16", "杯子"),
        ("", "gbk", "mug"),
    ],
)
def test_xml_in_other_encodings(tmp_path, start, encoding, name):
    text = XML.decode().replace("<size>", "<folder>图片</folder><size>").replace("mug", name)
    assert stoker.open(with_xml(tmp_path, (start + text).encode(encoding))).classes[1:] == [name]


def test_a_name_in_an_unknown_encoding_is_refused(tmp_path):
    with pytest.raises(stoker.DataError, match=r"a\.xml: the <name> of object 1 is not UTF-8"):
        stoker.open(with_xml(tmp_path, XML.replace(b"mug", "杯子".encode("gbk"))))


def test_vocs_masks_are_chosen_by_task(tmp_path):
    with pytest.raises(TypeError, match="task='segmentation'"):
        stoker.open(write_voc(tmp_path), split="val", masks=True)


def test_one_folder_under_two_names_needs_no_split(tmp_path):
    root = with_rows(tmp_path, ROWS, "train: images\nval: images\nnames: [cat, dog]")
    assert boxes(stoker.open(root)) == [YOLO_BOXES]
