"""Labels by file name, and labels that are nearly the same."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from fastlife import InputError
from fastlife.data import Reader, reconciled

READ = Reader().read
GREY = np.random.default_rng(0).integers(0, 256, (4, 8, 8), np.uint8)
LABELS = ["glass", "café, old", 7]


def build(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(GREY[0]).save(root / name)
    return root


@pytest.fixture
def photos(tmp_path):
    return build(tmp_path / "photos", "a.png", "b.jpg", "may/c.png")


def table(folder, text, name="labels.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        'file,label\nmay/c.png,7\na.png,glass\nb.jpg,"café, old"\n',
        "\ufeffFile Name;Class\r\n\r\na.png;glass\r\n;\r\nb.jpg;café, old\r\nmay\\c.png;7,0\r\n",
        "June's photos\t\t\n\t\t\nnote\tlabel\timage\nx\tglass \tA.PNG\n\tcafe\u0301, old\tb.jpg\n\t7.0\tc.png",
        "sep=;\rDatei;Sorte\rC:\\x\\photos\\a.png;glass\rC:\\x\\photos\\b.jpg;café, old\rC:\\x\\photos\\may\\c.png;7",
        'a.png, glass\nb.jpg, "café, old"\n./may/c.png, 7\na.png, glass',
        'id,breed\na,glass\nb,"café, old"\nc,7',
        ',id,Datei,label\n0,1,a.png,glass\n1,2,b.jpg,"café, old"\n2,3,c.png,7',
    ],
)
def test_label_files_as_spreadsheets_save_them(photos, tmp_path, text, caplog):
    assert READ(photos, table(tmp_path, text)).labels == LABELS
    assert "no file" not in caplog.text
    assert ("no column is headed label" in caplog.text) == ("Sorte" in text or "breed" in text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.png,café".encode("cp1252"), "CSV UTF-8"),
        ("file,label\na.png,glass".encode("utf-16-le"), "CSV UTF-8"),
        ("", "no columns"),
        ("file,cat,dog\na.png,0,1", "file, cat, dog; head exactly one"),
        ("file,label\na.png,café, old", "line 2 .* more cells"),
        ('file,label\na.png,"glass\nb.jpg,tin', "check its quotes"),
        ("file,label\na.png,glass\na.png,tin", "a.png has the labels glass, tin"),
        ("file,label\nz.png,glass", "no file such as a.png .* rows such as z.png"),
    ],
)
def test_an_unclear_label_file_is_refused(photos, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        READ(photos, table(tmp_path, text))


def test_what_is_not_matched_is_named(photos, tmp_path, caplog):
    assert READ(photos, table(tmp_path, "file,label\na.png,007\nb.jpg,#N/A\nz.png,tin")).labels == ["007", None, None]
    assert "no file was found for z.png" in caplog.text
    assert "no label, for may/c.png" in caplog.text


def test_one_name_in_several_folders(tmp_path, caplog):
    build(tmp_path, "train/0.png", "train/1.png", "test/0.png", "test/1.png")
    labels = {"train/0.png": "a", "test/0.png": "b", "test/1.png": "c"}
    assert READ(tmp_path, labels, "test").labels == ["b", "c"]
    assert "WARNING" not in caplog.text
    assert READ(tmp_path, labels).labels == READ(tmp_path / "train", labels).labels == ["a", None]
    with pytest.raises(InputError, match=r"0\.png in the labels could be"):
        READ(sorted(tmp_path.glob("*/0.png")), {"0.png": "a"})


def test_a_mapping_is_looked_up_by_name(photos):
    labels = {Path("c.png"): np.int64(7), "b.jpg": "café, old", photos / "a.png": "glass"}
    for source in (
        photos,
        sorted(photos.rglob("*.*")),
        READ(photos),
        [photos / "a.png", photos / "b.jpg", photos / "may"],
    ):
        assert READ(source, labels).labels == LABELS
    with pytest.raises(InputError, match="no file names"):
        READ(GREY, labels)


@pytest.mark.parametrize("container", [None, "zip", "gztar"])
def test_a_source_s_own_metadata_gives_its_labels(tmp_path, container):
    folder = build(tmp_path / "set", "train/x/0.png", "train/y/1.png", "test/0.png")
    table(folder / "train", "file_name,text,label\nx/0.png,a cat,cat\ny/1.png,a dog,dog", "metadata.csv")
    table(folder / "test", '{"file_name": "0.png", "kind": 3}\n\n', "metadata.jsonl")
    source = shutil.make_archive(folder, container, folder) if container else folder
    assert READ(source, True).labels == ["cat", "dog"]
    assert READ(source, True, "test").labels == [3]


def test_captions_are_not_labels(tmp_path):
    table(build(tmp_path, "cat/0.png"), "file_name,text\ncat/0.png,a cat asleep", "metadata.csv")
    assert READ(tmp_path, True).labels == ["cat"]


def test_labels_in_python():
    assert READ(GREY, [-1, "cafe\u0301", "café ", torch.tensor([2.0])]).labels == [None, "café", "café", 2]
    assert READ(GREY, np.array([-1, 0, 1, -2])).labels == [None, 0, 1, -2]
    with pytest.raises(InputError, match="one-hot rows"):
        READ(TensorDataset(torch.tensor(GREY), torch.eye(4)), True)


def test_a_shuffled_loader_takes_no_list_of_labels():
    dataset = TensorDataset(torch.tensor(GREY), torch.arange(4))
    assert READ(DataLoader(dataset, 3), list("abcd")).labels == list("abcd")
    with pytest.raises(InputError, match="shuffled"):
        READ(DataLoader(dataset, 3, shuffle=True), list("abcd"))
    with pytest.raises(InputError, match="shuffled"):
        READ(DataLoader(dataset, 3, shuffle=True), targets=GREY)
    found = READ(DataLoader(dataset, 3, shuffle=True), True)
    assert np.array_equal(found.pixels, READ(GREY[found.labels]).pixels)


def test_labels_take_the_known_spelling():
    known = ["glass", "cafe\u0301", 1, "a", -1]
    found = reconciled(known, ["Glass", "glass ", "café", True, "1", None, "A", "tin", "-1"])
    assert list(map(repr, found)) == list(map(repr, ["glass", "glass", "cafe\u0301", 1, 1, None, "A", "tin", -1]))
    assert reconciled(["Co", "CO"], ["CO", "Co"]) == ["CO", "Co"]
    with pytest.raises(InputError, match="'Co' or 'CO'"):
        reconciled(["Co", "CO"], ["co"])
    with pytest.raises(InputError, match="'tin' and 'Tin'"):
        reconciled(known, ["tin", "Tin"])
