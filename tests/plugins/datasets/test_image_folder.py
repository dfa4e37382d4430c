"""Folders of images as people have them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from kernwerk import ImagePreprocessing, KernwerkError, KernwerkWarning, build, find_images
from kernwerk_plugins.datasets import ImageFolder
from reference.images import write_images


@pytest.fixture(autouse=True)
def folders(isolated):
    write_images("train", 4)
    write_images("test", 2, seed=1)


def pixels(file):
    """(8, 8, 3), from 0 to 255."""
    plain = ImagePreprocessing(8, (0, 0, 0), (1, 1, 1))
    return (255 * plain.split([file], torch.zeros(1)).load().inputs[0]).permute(1, 2, 0)


def test_the_rows_are_those_of_torchvisions_image_folder():
    steps = [transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor()]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    data = build("data", {"_name_": "image_folder", "path": "train", "test_path": "test", "size": 28}).load(0)
    for folder, rows in {"train": data.train, "test": data.target}.items():
        wanted = datasets.ImageFolder(folder, transforms.Compose([*steps, normalise]))
        torch.testing.assert_close(rows.load().inputs, torch.stack([image for image, _ in wanted]))
        assert (rows.targets.tolist(), list(data.shape.outputs)) == (wanted.targets, wanted.classes)
    assert data.normalised


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (9, 9), 100), (100, 100, 100)),
        ("bits.png", Image.new("1", (9, 9), 1), (255, 255, 255)),
        ("deep.png", Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)), (100, 100, 100)),
        ("float.tiff", Image.new("F", (9, 9), 0.2), (51, 51, 51)),
        ("print.JPG", Image.new("CMYK", (9, 9), (255, 0, 255, 0)), (0, 255, 0)),
        ("clear.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)), (255, 255, 255)),
        ("palette.gif", Image.new("RGB", (1, 30), (255, 0, 0)).convert("P"), (255, 0, 0)),
    ],
)
def test_every_mode_reads_as_a_viewer_shows_it(name, image, colour):
    image.save(name)
    torch.testing.assert_close(pixels(name), torch.tensor(colour).float().expand(8, 8, 3))


def test_a_photo_is_turned_upright():
    upright = Image.open("train/red/0.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    upright.transpose(Image.Transpose.ROTATE_90).save("sideways.png", exif=exif)
    assert torch.equal(pixels("sideways.png"), pixels("train/red/0.png"))


def test_stray_files_are_left_out_and_counted():
    for name in (".DS_Store", "red/._0.png", "red/Thumbs.db", ".ipynb_checkpoints/a.png", "red/notes.txt"):
        Path("train", name).parent.mkdir(exist_ok=True)
        Path("train", name).write_text("x")
    for folder in ("empty", "red/2024"):
        Path("train", folder).mkdir()
    Path("train/red/loop").symlink_to(Path("train").resolve())
    for copy in ("cover.png", "red/2024/0.png"):
        shutil.copy("train/red/0.png", Path("train", copy))
    with pytest.warns(KernwerkWarning) as caught:
        data = ImageFolder("train", size=8).load(0)
    assert (data.shape.outputs, data.train.targets.bincount().tolist()) == (
        ("blue", "green", "red"),
        [4, 4, 5],
    )
    first, second = (str(each.message) for each in caught)
    assert "1 of the files" in first and "notes.txt" in first  # noqa: PT018
    assert "cover.png" in second


def test_broken_files_are_named_before_training():
    Path("test/red/page.jpg").write_text("<html>")
    with pytest.raises(KernwerkError, match=r"page\.jpg cannot be read as an image: its format is unknown"):
        ImageFolder("train", "test").load(0)
    Path("test/red/gone.jpg").symlink_to("nowhere")
    with pytest.raises(KernwerkError, match=r"2 files cannot be read as images: .*gone\.jpg, .*page\.jpg"):
        ImageFolder("train", "test").load(0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cut_off_file_is_named_when_it_is_read(workers):
    file = Path("train/red/1.png")
    file.write_bytes(file.read_bytes()[:500])
    rows = ImageFolder("train", size=8, workers=workers).load(0).train
    with pytest.raises(KernwerkError, match=r"^train/red/1\.png cannot be read as an image: .*truncated"):
        rows.load()


def test_test_classes_are_matched_by_name():
    shutil.rmtree("test/blue")
    assert ImageFolder("train", "test").load(0).target.targets.tolist() == [1, 1, 2, 2]
    data = ImageFolder("train", "test", classes=["red", "blue"]).load(0)
    assert (data.shape.outputs, data.target.targets.tolist()) == (("blue", "red"), [1, 1])
    assert ImageFolder("train", classes=2).load(0).shape.outputs == ("blue", "green")
    shutil.move("test/green", "test/gren")
    with pytest.raises(KernwerkError, match="Did you mean 'green'"):
        ImageFolder("train", "test").load(0)


def test_classes_that_are_numbers_can_be_listed():
    for number, name in enumerate(["red", "green", "blue"]):
        shutil.move(f"train/{name}", f"train/{number}")
    dataset = build("data", {"_name_": "image_folder", "path": "train", "classes": [0, 2]})
    assert dataset.load(0).shape.outputs == ("0", "2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "nowhere"}, "There is no folder nowhere"),
        ({"path": "."}, "holds the splits test and train"),
        ({"path": "train/red"}, "no class folders"),
        ({"path": "train/red/0.png"}, "is a file"),
        ({"classes": 4}, "3 class folders"),
        ({"classes": ["red", "bleu"]}, "Did you mean 'blue'"),
        ({"size": 0}, "at least 1 pixel"),
        ({"std": [1, 0, 1]}, "must be positive"),
        ({"workers": -1}, "0 or more"),
        ({"transform": {"size": 3}}, "must build a function"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(KernwerkError, match=message):
        ImageFolder(**{"path": "train", **settings}).load(0)


def test_a_transform_of_ones_own_runs_before_the_usual_steps():
    grey = {"_target_": "torchvision.transforms.v2.Grayscale", "num_output_channels": 3}
    config = {"_name_": "image_folder", "path": "train", "size": 8, "mean": [0] * 3, "std": [1] * 3}
    data = build("data", config | {"transform": grey}).load(0)
    inputs = data.train.load().inputs
    assert inputs.shape == (12, 3, 8, 8)
    assert torch.equal(inputs[:, 0], inputs[:, 2])
    assert data.images.transform == grey


def test_the_fingerprint_survives_a_copy_but_not_a_changed_image():
    def fingerprint(folder):
        return ImageFolder(folder, size=8).load(0).train.fingerprint()

    shutil.copytree("train", "copy")
    assert fingerprint("copy") == fingerprint("train")
    Image.new("RGB", (5, 5)).save(find_images("copy")[5])
    assert fingerprint("copy") != fingerprint("train")


@pytest.fixture
def domains():
    for seed, name in enumerate(["art", "photo", "sketch"]):
        write_images(f"domains/{name}", 2, seed)
    shutil.rmtree("domains/art/blue")


@pytest.mark.usefixtures("domains")
def test_domains_become_groups_without_reading_the_images():
    Path("domains/photo/red/1.png").write_bytes(Path("domains/photo/red/1.png").read_bytes()[:500])
    data = ImageFolder("domains", size=8, layout="domain/class").load(0)
    assert (data.shape.outputs, data.group_names[1]) == (("blue", "green", "red"), ("art", "photo", "sketch"))
    assert data.train.groups.tolist() == [0] * 4 + [1] * 6 + [2] * 6
    assert data.train.targets.tolist() == [1, 1, 2, 2] + [0, 0, 1, 1, 2, 2] * 2
    read = data.train[torch.tensor([0, 4, 15])].load()
    assert (read.groups.tolist(), read.targets.tolist()) == ([0, 1, 2], [1, 0, 2])
    assert read.inputs.mean((2, 3)).argmax(1).tolist() == [1, 2, 0]


@pytest.mark.usefixtures("domains")
def test_domains_are_not_taken_for_classes_unasked():
    with pytest.raises(KernwerkError, match=r"look like domains.*data.layout=domain/class"):
        ImageFolder("domains", size=8).load(0)
    assert ImageFolder("domains", size=8, layout="class").load(0).shape.outputs == ("art", "photo", "sketch")
    with pytest.raises(KernwerkError, match=r"Put each image at train.DOMAIN.CLASS.IMAGE"):
        ImageFolder("train", layout="domain/class").load(0)
    for name in ("red", "green", "blue"):  # As in Tiny ImageNet.
        shutil.copytree(f"train/{name}", f"tiny/{name}/images")
    assert ImageFolder("tiny", size=8).load(0).shape.n_outputs == 3


@pytest.mark.usefixtures("domains", "undrawn")
def test_a_test_domain_is_left_out_of_training(kernwerk):
    data = ImageFolder("domains", "domains/photo", size=8, layout="domain/class").load(0)
    assert (data.group_names[1], len(data.train), len(data.target)) == (("art", "sketch"), 10, 6)
    for name in ("cartoon", "sketch"):
        write_images(f"new/{name}", 1)
    assert (
        ImageFolder("domains", "new", layout="domain/class").load(0).target.groups.tolist()
        == [3] * 3 + [2] * 3
    )
    command = "data=image_folder data.path=domains data.layout=domain/class data.size=8 data.test_path=new"
    assert kernwerk(command, "loss=coral model.width=8 trainer.max_epochs=2").metrics["target/rows"] == 6
