"""Folders as real datasets lay them out: with label files, and with images/ or masks/ in them."""

import json
import pickle
import zipfile

import pytest
import writers as w
from support import make_jpeg, targets

import stoker

JPEG = make_jpeg(16, 16)

pytestmark = pytest.mark.filterwarnings("error")


def tree(root, images, **texts):
    """Keywords name text files, with `__` for a slash and the last `_` for a dot."""
    names = {".".join(name.replace("__", "/").rsplit("_", 1)): text for name, text in texts.items()}
    files = dict.fromkeys(images.split(), JPEG) | {n: text.encode() for n, text in names.items()}
    return w.write_files(root / "data", files)


def named(source):
    return [source.classes[label] for label in targets(source)]


def coco(files=("p.jpg",), categories=((1, "cat"),), note=(), image=(), **changes):
    """Has a box of each category in the first image."""
    images = [
        {"id": i, "file_name": name, "width": 16, "height": 16} for i, name in enumerate(files)
    ]
    notes = [
        {"id": 7, "image_id": 0, "category_id": i, "bbox": [1, 2, 3, 4]} for i, _ in categories
    ]
    document = {
        "images": [each | dict(image) for each in images],
        "annotations": [each | dict(note) for each in notes],
        "categories": [{"id": i, "name": name} for i, name in categories],
    }
    return json.dumps(document | changes)


def box_labels(source):
    return source.record(0).target["labels"].tolist()


ROWS = "p.jpg,cat\nq.jpg,dog\n"
LINES = '{"file_name": "p.jpg", "label": "cat"}\n{"file_name": "q.jpg", "label": "dog"}\n'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("images", "texts", "options"),
    [
        ("p.jpg q.jpg", {"metadata_csv": "file_name,label\n" + ROWS}, {}),
        ("train/p.jpg train/q.jpg", {"train__metadata_jsonl": LINES}, {"split": "train"}),
        ("x/p.jpg y/q.jpg", {"metadata_csv": "file_name,label\nx/p.jpg,cat\ny/q.jpg,dog"}, {}),
        ("images/p.jpg images/q.jpg", {"labels_csv": ROWS}, {}),
        (
            "images/p.jpg images/q.jpg",
            {"train_csv": ROWS, "val_csv": "p.jpg,cat"},
            {"split": "train"},
        ),
        ("train/p.jpg train/q.jpg test/r.jpg", {"trainLabels_csv": ROWS}, {"split": "train"}),
        ("p.jpg q.jpg", {"labels_csv": "id,breed\np,cat\nq,dog"}, {"suffix": ".jpg"}),
        ("images/cat/p.jpg images/dog/q.jpg", {"images_txt": "1 cat/p.jpg\n2 dog/q.jpg"}, {}),
        ("cat/p.jpg dog/q.jpg", {"metadata_csv": "source,year\nweb,2020"}, {}),
        ("data/cat/p.jpg data/dog/q.jpg", {}, {}),
        ("train/p.jpg train/q.jpg test/r.jpg", {"labels_csv": ROWS}, {"split": "train"}),
        ("train/cat/p.jpg train/dog/q.jpg", {}, {}),
        ("train/p.jpg train/q.jpg", {"train__metadata_jsonl": LINES}, {}),
    ],
)
def test_the_labels_beside_the_images_are_read(tmp_path, images, texts, options):
    root = tree(tmp_path, images, **texts)
    zipped = w.zip_of(root, tmp_path / "data.zip", zipfile.ZIP_DEFLATED)
    has_list = bool(texts) and "images_txt" not in texts and "source" not in str(texts)
    for data in [root, zipped, w.tar_of(root, tmp_path / "data.tar")] if has_list else [root]:
        source = stoker.open(data, **options)
        assert named(source) == ["cat", "dog"]
        assert source.record(1).image == JPEG


@pytest.mark.parametrize("ending", ["zip", "tar"])
def test_archives_with_label_files_share_one_class_map(tmp_path, ending):
    pack = w.zip_of if ending == "zip" else w.tar_of
    for split, rows in {"train": ROWS, "val": "q.jpg,dog\n"}.items():
        root = tree(tmp_path / split, "p.jpg q.jpg", metadata_csv="file_name,label\n" + rows)
        pack(root, tmp_path / f"{split}.{ending}")
    val = stoker.open(tmp_path / f"val.{ending}")
    assert (val.classes, targets(val)) == (["cat", "dog"], [1])
    assert next(iter(stoker.Loader(pickle.loads(pickle.dumps(val)), 1)))[1].tolist() == [1]
    pack(tree(tmp_path / "test", "dog/q.jpg emu/q.jpg"), tmp_path / f"test.{ending}")
    with pytest.raises(stoker.DataError, match=r"pass classes=.*metadata\.csv"):
        stoker.open(tmp_path / f"test.{ending}")


def test_a_zipped_coco_export(tmp_path):
    root = tree(tmp_path, "images/p.jpg", result_json=coco(categories=[(3, "dog")]))
    source = stoker.open(w.zip_of(root, tmp_path / "x.zip", zipfile.ZIP_DEFLATED))
    assert (source[0][1]["boxes"].tolist(), box_labels(source)) == ([[1, 2, 4, 6]], [3])


def test_a_listed_file_that_the_archive_lacks_is_named(tmp_path):
    root = tree(tmp_path, "p.jpg", metadata_csv="file_name,label\n" + ROWS)
    with pytest.raises(stoker.DataError, match=r"x\.zip: it lacks the listed file q\.jpg"):
        stoker.open(w.zip_of(root, tmp_path / "x.zip"))


def test_a_list_beside_archives_of_bare_images_is_named(tmp_path):
    root = tree(tmp_path, "p.jpg q.jpg")
    (tmp_path / "all").mkdir()
    (tmp_path / "all/train.csv").write_text(ROWS)
    zipped = w.zip_of(root, tmp_path / "all/train.zip")
    shards = [w.tar_of(root, tmp_path / f"all/images_00{n}.tar") for n in (1, 2)]
    for data in (zipped, shards, shards[0]):
        with pytest.raises(stoker.DataError, match=r"train\.csv seems to hold labels"):
            stoker.open(data)
        assert set(targets(stoker.open(data, labels="none"))) == {-1}


@pytest.mark.parametrize(
    ("texts", "contradicts"),
    [
        ({"train_csv": "id,url,landmark_id\np,x,7\nq,x,9\nr,x,7"}, True),
        ({"train_txt": "a/p.jpg 0\na/q.jpg 1\nb/r.jpg 0"}, True),
        ({"labels_csv": "p.jpg,cat\nq.jpg,cat\nr.jpg,dog"}, True),
        ({"labels_csv": "file,label\np.jpg,a\nq.jpg,a\nr.jpg,b"}, False),
        ({"train_txt": "a/p.jpg 0\na/q.jpg 0\nb/r.jpg 1"}, False),
        ({"train_csv": "file,width,height\np.jpg,1,2\nq.jpg,3,4"}, False),
        ({"train_csv": "file,fold\np.jpg,1\nq.jpg,2\nr.jpg,1"}, False),
        ({"train_csv": "file,target,kind\np.jpg,1,a\nq.jpg,2,a\nr.jpg,1,b"}, False),
        ({"train__dataset_json": '{"labels": [["a/p.jpg", 0], ["a/q.jpg", 1]]}'}, True),
    ],
)
def test_folders_are_no_classes_if_a_list_contradicts_them(tmp_path, texts, contradicts):
    root = tree(tmp_path, "train/a/p.jpg train/a/q.jpg train/b/r.jpg", **texts)
    for path, options in ((root, {"split": "train"}), (root / "train", {})):
        if contradicts:
            with pytest.raises(stoker.DataError, match="seems to hold labels"):
                stoker.open(path, **options)
        labels = "folders" if contradicts else None
        assert targets(stoker.open(path, labels=labels, **options)) == [0, 0, 1]


@pytest.mark.parametrize("texts", [{}, {"train_tsv": "train/a/p.jpg\ta\ntrain/b/p.jpg\tb"}])
def test_a_list_shares_the_classes_of_training_data_in_another_form(tmp_path, texts):
    root = tree(tmp_path, "train/a/p.jpg train/b/p.jpg q.jpg", val_csv="q.jpg,b", **texts)
    val = stoker.open(root / "val.csv")
    assert (val.classes, targets(val)) == (["a", "b"], [1])


def test_folders_that_each_hold_splits_are_classes_only_on_request(tmp_path):
    root = tree(tmp_path, "day/train/p.png night/train/p.png")
    with pytest.raises(stoker.DataError, match="each of day, night holds splits"):
        stoker.open(root)
    assert targets(stoker.open(root, labels="folders")) == [0, 1]


def test_extensions_choose_the_samples(tmp_path):
    root = tree(tmp_path, "cat/a.gif cat/b.jpg dog/c.GIF dog/d.JPG")
    for data in (root, w.zip_of(root, tmp_path / "x.zip"), w.tar_of(root, tmp_path / "x.tar")):
        assert targets(stoker.open(data)) == [0, 0, 1, 1]
        source = stoker.open(data, extensions=[".jpg"])
        assert (targets(source), source.name(1)[-5:]) == ([0, 1], "d.JPG")


def test_one_list_for_all_split_folders(tmp_path):
    rows = "file_name,label\ntrain/p.jpg,cat\ntrain/q.jpg,dog\ntest/q.jpg,dog\n"
    root = tree(tmp_path, "train/p.jpg train/q.jpg test/q.jpg", metadata_csv=rows)
    assert targets(stoker.open(root, split="train")) == [0, 1]
    assert targets(stoker.open(root, split="test")) == [1]


def test_tiny_imagenet(tmp_path):
    images = " ".join(f"train/{name}/images/0.JPEG" for name in ("n01", "n02", "n03"))
    root = tree(
        tmp_path,
        f"{images} val/images/p.JPEG val/images/q.JPEG test/images/r.JPEG",
        train__n01__n01_boxes_txt="0.JPEG\t0\t1\t8\t9\n",
        val__val_annotations_txt="p.JPEG\tn03\t0\t1\t8\t9\nq.JPEG\tn02\t2\t3\t7\t6\n",
        wnids_txt="n01\nn02\nn03\n",
    )
    for split, expected in {"train": [0, 1, 2], "val": [2, 1], "test": [-1]}.items():
        assert targets(stoker.open(root / split)) == expected
        assert targets(stoker.open(root, split=split)) == expected


def test_roboflows_classes_file(tmp_path):
    root = tree(tmp_path, "train/p.jpg valid/q.jpg")
    (root / "train/_classes.csv").write_text("filename, cat, dog\np.jpg, 1, 0\n")
    (root / "valid/_classes.csv").write_text("filename, dog\nq.jpg, 1\n")
    val = stoker.open(root, split="val")
    assert (val.classes, list(val.record(0).target)) == (["cat", "dog"], [0, 1])


@pytest.mark.parametrize(
    ("images", "texts", "culprit"),
    [
        ("faces/p.jpg masks/p.png", {}, "masks/"),
        ("images/p.jpg", {"masks__p_npy": ""}, "masks/"),
        ("JPEGImages/p.jpg", {"Annotations__p_mat": ""}, "Annotations/"),
        ("a/images/p.jpg a/masks/p.png b/images/p.jpg b/masks/p.png", {}, "a/masks/"),
        ("a/images/p.jpg b/images/p.jpg", {"a__labels__p_txt": "0"}, "a/labels/"),
        ("a/p.jpg b/p.jpg", {"a__metadata_csv": "file_name,label\np.jpg,cat"}, "a/metadata.csv"),
        ("p.jpg", {"labels_csv": "filename,class,xmin\np.jpg,cat,1"}, "labels.csv"),
        ("images/p.jpg images/q.jpg", {"meta__all_txt": ROWS}, "meta/all.txt"),
        ("p.jpg", {"p_pts": "version: 1"}, "p.pts"),
        ("p.jpg", {"p_txt": "a caption"}, "p.txt"),
        ("jpg/p.jpg", {"imagelabels_mat": ""}, "imagelabels.mat"),
        ("p.jpg q.jpg", {"birds_csv": "id,species\np,gull\nq,tern"}, "birds.csv"),
        ("aligned/p.jpg", {"attributes_txt": "Bald Young\np.jpg -1 1"}, "attributes.txt"),
        ("part1/p.jpg part2/q.jpg", {"lesions_csv": ROWS}, "lesions.csv"),
    ],
)
def test_labels_that_are_not_read_are_named(tmp_path, images, texts, culprit):
    root = tree(tmp_path, images, **texts)
    for data in (root, w.zip_of(root, tmp_path / "x.zip")):
        with pytest.raises(
            stoker.DataError, match=f"{culprit} seems to hold labels.*labels='none'"
        ):
            stoker.open(data)
        assert targets(stoker.open(data, labels="none")) == [-1] * images.count(".jpg")


def test_a_class_map_does_not_hide_unread_labels(tmp_path):
    root = tree(tmp_path, "images/p.jpg", labels__p_json="{}")
    with pytest.raises(stoker.DataError, match="labels/ seems to hold labels"):
        stoker.open(root, classes=["cat", "dog"])
    with pytest.raises(stoker.DataError, match="labels/ seems to hold labels"):
        stoker.open(root / "images")


def test_a_list_beside_the_folder_is_named(tmp_path):
    root = tree(tmp_path, "train/p.jpg train/q.jpg test/r.jpg", train_csv=ROWS)
    (root / "sample_submission.csv").write_text("id,label\nr.jpg,cat\n")
    with pytest.raises(stoker.DataError, match=r"\.\./train\.csv seems to hold labels"):
        stoker.open(root / "train")
    assert targets(stoker.open(root / "test")) == targets(stoker.open(root, split="test")) == [-1]


def test_folders_for_kinds_of_file_are_classes_only_on_request(tmp_path):
    root = tree(tmp_path, "hats/p.jpg images/p.jpg masks/p.jpg")
    with pytest.raises(stoker.DataError, match="images/ is not taken for a class"):
        stoker.open(root, labels="folders")
    assert targets(stoker.open(root, classes=["hats", "images", "masks"])) == [0, 1, 2]
    faces = tree(tmp_path / "faces", "mask/p.jpg no_mask/p.jpg")
    assert stoker.open(faces).classes == ["mask", "no_mask"]


def test_a_wrapping_folder_is_not_the_only_class(tmp_path):
    with pytest.raises(stoker.DataError, match="Pets/ would be the only class; open that folder"):
        stoker.open(tree(tmp_path, "Pets/cat/p.jpg Pets/dog/p.jpg"))


def test_an_option_for_a_label_file_that_is_not_there(tmp_path):
    with pytest.raises(TypeError, match="no option 'suffix'"):
        stoker.open(tree(tmp_path, "p.jpg"), suffix=".jpg")


def test_cocos_root(tmp_path):
    texts = {
        f"annotations__{kind}_{split}2017_json": coco([f"{split}.jpg"], categories)
        for split, categories in (("train", [(1, "cat"), (3, "dog")]), ("val", [(3, "dog")]))
        for kind in ("instances", "captions")
    }
    root = tree(tmp_path, "train2017/train.jpg val2017/val.jpg", **texts)
    with pytest.raises(stoker.DataError, match="split='train2017' or split='val2017'"):
        stoker.open(root)
    for split in ("val", "val2017"):
        assert box_labels(stoker.open(root, split=split)) == [3]
        assert box_labels(stoker.open(root, split=split, remap=True)) == [1]


def test_categories_that_are_not_listed_keep_their_place_in_all_splits(tmp_path):
    unlisted = json.loads(coco(categories=[(1, "a"), (2, "b")])) | {"categories": []}
    root = tree(
        tmp_path, "p.jpg", train_json=json.dumps(unlisted), val_json=coco(categories=[(2, "2")])
    )
    assert box_labels(stoker.open(root / "val.json", remap=True)) == [1]


def test_a_real_coco_root(shared_data):
    ours = stoker.open(shared_data / "coco")
    theirs = stoker.open(shared_data / "coco/annotations/instances_val2017.json")
    assert (ours.classes[1], len(ours)) == ("person", len(theirs))


@pytest.mark.parametrize("remap", [False, True])
def test_coco_categories_are_matched_by_name(tmp_path, remap):
    """Roboflow repeats a name for its dummy category, and other tools number each file afresh."""
    root = tree(tmp_path, "train/p.jpg valid/p.jpg test/p.jpg")
    trained = [(0, "cat"), (1, "cat"), (2, "dog")]
    for split, own in {
        "train": trained,
        "valid": trained,
        "test": [(1, "dog"), (2, "ant")],
    }.items():
        (root / split / "_annotations.coco.json").write_text(coco(categories=own))
    train = stoker.open(root, split="train", remap=remap)
    assert train.classes == ["cat", "cat", "dog", "ant"]
    for split, expected in {"valid": [0, 1, 2], "test": [2, 3]}.items():
        for classes in (None, train.classes):
            source = stoker.open(root / split, classes=classes, remap=remap)
            assert (source.classes, box_labels(source)) == (train.classes, expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"annotations": {"7": {"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4]}}},
        {"image": {"file_name": None, "coco_url": "http://images.cocodataset.org/images/p.jpg"}},
        {"image": {"file_name": "C:\\Users\\me\\upload\\p.jpg", "width": "16", "height": None}},
        {"note": {"image_id": "0", "category_id": 1.0, "iscrowd": False, "area": None}},
        {"note": {"bbox": ["4", "6", "-3", "-4"]}},
        {"note": {"bbox": [], "segmentation": [[1, 2, 4, 2, 4, 6]]}},
    ],
)
def test_coco_as_tools_export_it(tmp_path, changes):
    source = stoker.open(tree(tmp_path, "images/p.jpg", result_json="\ufeff" + coco(**changes)))
    assert (source[0][1]["boxes"].tolist(), box_labels(source)) == ([[1, 2, 4, 6]], [1])


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"annotations": [1]}, "annotations"),
        ({"images": ["p.jpg"]}, "images"),
        ({"image": {"width": "wide"}}, "width"),
        ({"image": {"id": [0]}}, "id"),
        ({"image": {"file_name": 3}}, "file_name"),
        ({"note": {"category_id": 1.5}}, "category_id"),
        ({"note": {"iscrowd": "yes"}}, "iscrowd"),
        ({"note": {"image_id": 9}}, "image_id"),
        ({"note": {"bbox": "1234"}}, "bbox"),
        ({"note": {"keypoints": [1, 2]}}, "keypoints"),
        ({"categories": [(1, "cat"), (1, "dog")]}, "categories"),
    ],
)
def test_malformed_coco_names_the_field(tmp_path, changes, field):
    root = tree(tmp_path, "p.jpg", x_json=coco(**changes))
    with pytest.raises(stoker.DataError, match=f"x.json.*'{field}'"):
        stoker.open(root / "x.json", keypoints=field == "keypoints")
