"""Directories of images as people have them: layouts, formats, damage and duplicates."""

import os
import shutil
import struct
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from nexus_bench.errors import InputError
from nexus_bench.records.ownership import MARKER
from nexus_bench.techniques.data import FilesSpec
from nexus_bench.workloads.files.splits import list_splits
from nexus_bench.workloads.images import corpus as image_corpus
from nexus_bench.workloads.images.decoding import decode_image
from nexus_bench.workloads.images.listing import list_image_splits
from nexus_bench.workloads.images.preprocessing import Preprocessor, create_builtin_preprocessor
from tests.support.image_samples import write_images

PHOTOS = Path("photos")
CLASSES = ("blue", "green", "red")
ORIENTATION_TAG = 0x0112


def create_spec(name="photos", **options):
    return FilesSpec.create_subclass(name, Path.cwd())(**options)


def load_corpus(name="photos", preprocessor=None, **options):
    preprocessor = preprocessor or create_builtin_preprocessor(3)
    return image_corpus.load_image_corpus(create_spec(name, **options), preprocessor)


def count_labels(images):
    return Counter(image.label for image in images)


def test_text_file_among_images_is_not_a_corpus():
    Path("scans/cat").mkdir(parents=True)
    Path("scans/classes.txt").write_text("cat\n")
    for index in range(21):
        Image.new("RGB", (1, 1)).save(f"scans/cat/{index}.png")
    with pytest.raises(InputError, match=r"21 binary files, such as 0\.png, and only 1 text file"):
        list_splits(create_spec("scans"))
    assert [path.name for path in list_splits(create_spec("scans/**/*.txt"))[0].files] == [
        "classes.txt"
    ]


def list_digests(images):
    return [image.digest for image in images]


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("gray.png", Image.new("L", (4, 4), 77), {}, (77, 77, 77)),
        ("bits.bmp", Image.new("1", (4, 4), 1), {}, (255, 255, 255)),
        ("palette.gif", Image.new("P", (4, 4), (10, 20, 30)), {}, (10, 20, 30)),
        ("key.png", Image.new("P", (4, 4), (10, 20, 30)), {"transparency": 0}, (255, 255, 255)),
        ("cyan.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {}, (0, 255, 255)),
        ("alpha.png", Image.new("RGBA", (4, 4), (0, 255, 0, 51)), {}, (204, 255, 204)),
        ("gray-alpha.png", Image.new("LA", (4, 4), (9, 0)), {}, (255, 255, 255)),
        ("16.png", Image.new("I;16", (4, 4), 100 * 257), {}, (100, 100, 100)),
        ("16.tif", Image.new("I;16B", (4, 4), 100 * 257), {}, (100, 100, 100)),
        ("16.pgm", Image.new("I", (4, 4), 100 * 257), {}, (100, 100, 100)),
        ("float.tif", Image.new("F", (4, 4), 0.2), {}, (51, 51, 51)),
        ("webp.jpg", Image.new("RGB", (4, 4), "red"), {"format": "WEBP"}, (255, 0, 0)),
    ],
)
def test_each_pixel_format_decodes_to_its_displayed_color(name, image, options, expected):
    image.save(name, **options)
    decoded = decode_image(Path(name))
    assert decoded.mode == "RGB"
    assert decoded.getpixel((1, 1)) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation_is_applied_once(suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ORIENTATION_TAG] = orientation
        Image.fromarray(pixels).save(path := Path(f"photo{suffix}"), exif=exif)
        decoded = decode_image(path)
        assert decoded.size == ((6, 10) if orientation > 4 else (10, 6))
        with Image.open(path) as image:
            assert decoded.tobytes() == ImageOps.exif_transpose(image).tobytes()


def test_split_is_stratified_and_independent_of_file_names():
    counts = {"a": 200, "b": 20, "c": 2, "d": 1}
    for seed, (name, count) in enumerate(counts.items()):
        write_images(PHOTOS, count, seed, [name], ".bmp")
    splits = list_image_splits(create_spec())
    assert count_labels(splits.validation) == {"a": 20, "b": 2, "c": 1}
    assert count_labels(splits.train + splits.validation) == counts
    assert count_labels(list_image_splits(create_spec(validation_share=0.99)).train) == {
        "a": 2,
        **dict.fromkeys("bcd", 1),
    }

    for index, path in enumerate(sorted(PHOTOS.glob("*/*"), reverse=True)):
        path.rename(path.with_name(f"renamed-{index}.BMP"))
    renamed = list_image_splits(create_spec())
    assert list_digests(renamed.train) == list_digests(splits.train)
    assert list_digests(renamed.validation) == list_digests(splits.validation)


def test_tuning_trains_on_every_class():
    write_images(PHOTOS, 6, classes=[f"class-{index}" for index in range(20)], suffix=".bmp")
    train, _ = load_corpus().split_for_tuning(1)
    assert len(set(train.get_batch(np.arange(len(train)))[1])) == 20


def test_evaluation_scores_a_limited_number_of_images(monkeypatch):
    write_images(PHOTOS)
    monkeypatch.setattr(image_corpus, "DEFAULT_VALIDATION_COUNT", 4)
    for options, expected in [({}, 4), ({"validation_tokens": 9}, 9)]:
        corpus = load_corpus(validation_share=0.5, **options)
        assert len(corpus.load_examples("validation", 1)) == expected
        assert f"scores {expected} of the 15 validation images" in corpus.notes[0]


def test_copies_never_cross_the_split():
    write_images(PHOTOS)
    for path in list(PHOTOS.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    shutil.copy(PHOTOS / "blue/0-0.png", PHOTOS / "red/mislabeled.png")
    splits = list_image_splits(create_spec())
    assert len(splits.train) + len(splits.validation) == 61
    assert not set(list_digests(splits.train)) & set(list_digests(splits.validation))
    assert splits.notes == ("Also in another class: 1 image, such as red/mislabeled.png.",)


@pytest.mark.parametrize("name", ["val", "validation", "Valid", "test"])
def test_split_directories_are_used_without_their_overlap(name):
    write_images(PHOTOS / "train")
    write_images(PHOTOS / name, 2, seed=1, classes=["red"])
    shutil.copy(PHOTOS / name / "red/1-0.png", PHOTOS / "train/red/leak.png")
    splits = list_image_splits(create_spec())
    assert count_labels(splits.train) == dict.fromkeys(CLASSES, 10)
    assert count_labels(splits.validation) == {"red": 2}
    assert "in the validation set: 1 image, such as train/red/leak.png" in splits.notes[0]
    assert list(load_corpus().load_examples("validation", 1).targets) == [2, 2]


def test_options_and_unlabeled_test_directory_select_the_splits():
    write_images(PHOTOS / "train")
    write_images(PHOTOS, 3, seed=1, classes=["test"])
    splits = list_image_splits(create_spec())
    assert count_labels(splits.validation) == dict.fromkeys(CLASSES, 1)
    assert splits.notes == ("Not used: 1 split, such as test.",)

    write_images(PHOTOS / "extra", 4, seed=2)
    for options in ({"validation": "photos/extra"}, {"validation_split": "extra"}):
        assert len(list_image_splits(create_spec(**options)).validation) == 12
    assert len(list_image_splits(create_spec(split="extra")).train) == 9
    with pytest.raises(InputError, match="train is named as a split, but extra is not"):
        list_image_splits(create_spec())


def test_train_and_test_can_be_classes():
    write_images(PHOTOS, classes=["car", "test", "train"])
    assert load_corpus().class_names == ("car", "test", "train")


def test_clutter_and_links_leave_the_data_unchanged():
    expected = load_corpus(write_images(Path("clean")).name)
    write_images(PHOTOS)
    for name in (".DS_Store", "red/Thumbs.db", "red/._0-0.png", "__MACOSX/red/._0-0.png"):
        (PHOTOS / name).parent.mkdir(parents=True, exist_ok=True)
        (PHOTOS / name).write_bytes(b"\0\5")
    for name in ("README.md", "labels.csv", "red/notes.txt"):
        (PHOTOS / name).write_text("text")
    write_images(PHOTOS, 1, classes=[".ipynb_checkpoints", "results"])
    (PHOTOS / "results" / MARKER).touch()
    (PHOTOS / "empty").mkdir()
    shutil.copy(PHOTOS / "red/0-0.png", PHOTOS / "preview.png")
    (PHOTOS / "blue").rename("elsewhere")
    (PHOTOS / "blue").symlink_to("../elsewhere")
    (PHOTOS / "green/0-0.png").rename("blob")
    (PHOTOS / "green/link.PNG").symlink_to("../../blob")
    (PHOTOS / "green/loop").symlink_to("..")
    (PHOTOS / "red/2024").mkdir()
    (PHOTOS / "red/0-1.png").rename(PHOTOS / "red/2024" / os.fsdecode(b"caf\xe9.png"))

    corpus = load_corpus()
    assert (corpus.digest, corpus.class_names) == (expected.digest, CLASSES)
    assert corpus.notes == (
        "Excluded for being in no class: 1 image, such as preview.png.",
        "Excluded for having no image suffix: 2 files, such as labels.csv.",
        "Excluded for having no image: 1 class name, such as empty.",
    )


def test_digest_follows_pixels_labels_split_and_preprocessing():
    write_images(PHOTOS)
    digests = [load_corpus().digest, load_corpus(validation_share=0.3).digest]
    digests.append(load_corpus(preprocessor=create_builtin_preprocessor(1)).digest)
    (PHOTOS / "red/0-0.png").rename(PHOTOS / "blue/moved.png")
    digests.append(load_corpus().digest)
    Image.new("RGB", (30, 30), "white").save(PHOTOS / "red/0-1.png")
    corpus = load_corpus()
    assert len({*digests, corpus.digest}) == 5
    splits = [corpus.load_examples(split, 1) for split in ("train", "validation")]
    assert sum((examples.inputs == 255).all((1, 2, 3)).sum() for examples in splits) == 1


def test_second_load_decodes_nothing(monkeypatch):
    write_images(PHOTOS)
    expected = load_corpus()
    monkeypatch.delattr(Image, "open")
    assert load_corpus().directory == expected.directory


def write_png_header(path, width, height):
    """Write a PNG that declares a size, and has no pixels to decode."""

    def create_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + create_chunk(header) + create_chunk(b"IDAT"))


@pytest.mark.parametrize(
    ("name", "write_file", "cause"),
    [
        ("empty.jpg", Path.touch, "not an image"),
        ("page.jpg", lambda path: path.write_text("<html>404</html>"), "not an image"),
        ("script.jpg", lambda path: Image.new("L", (4, 4)).save(path, "EPS"), "not an image"),
        ("phone.HEIC", lambda path: path.write_bytes(b"\0\0\0\x18ftypheic"), "Convert it to JPEG"),
        ("link.jpg", lambda path: path.symlink_to("missing"), "No such file"),
        ("more", lambda path: path.symlink_to("missing"), "broken symbolic link"),
        ("bomb.png", lambda path: write_png_header(path, 20_000, 20_000), "decompression bomb"),
        ("line.png", lambda path: write_png_header(path, 100_000, 1), "aspect ratio"),
    ],
)
def test_invalid_file_is_named_before_any_image_is_decoded(monkeypatch, name, write_file, cause):
    write_file(write_images(PHOTOS) / "red" / name)
    monkeypatch.delattr(image_corpus, "decode_image")
    with pytest.raises(InputError, match=rf'data "photos": .*photos/red/{name}.*{cause}'):
        load_corpus()


def test_undecodable_pixels_are_named_and_not_cached():
    path = write_images(PHOTOS, suffix=".jpg") / "green/0-3.jpg"
    content = path.read_bytes()
    path.write_bytes(content[:-100])
    for _ in range(2):
        with pytest.raises(InputError, match=r"green/0-3\.jpg cannot be read: .*truncated"):
            load_corpus()
    Image.new("F", (4, 4), -1000.0).save(path, "TIFF")
    with pytest.raises(InputError, match=r"0-3\.jpg cannot be read: .*not between 0 and 1"):
        load_corpus()


def test_file_that_changes_after_hashing_is_not_cached(monkeypatch):
    write_images(PHOTOS, seed=3)
    monkeypatch.setattr(image_corpus, "check_header", lambda p: Image.new("L", (4, 4)).save(p))
    with pytest.raises(InputError, match="changed while it was read"):
        load_corpus()


@pytest.mark.parametrize(
    ("directories", "count", "message"),
    [
        (["photos"], 2, "photos has no class directories"),
        (["photos/cat"], 2, 'only the class "cat"'),
        (["photos/cat", "photos/dog"], 1, "none is left for validation"),
        (["photos/cat", os.fsdecode(b"photos/\xff")], 2, "not valid UTF-8"),
        (
            ["photos/train/cat", "photos/train/dog", "photos/val/Cats"],
            2,
            'val/Cats is a class with no training image.*Did you mean "cat"',
        ),
    ],
)
def test_invalid_layout_says_what_to_change(directories, count, message):
    write_images(Path(), count, classes=directories)
    with pytest.raises(InputError, match=message):
        load_corpus()


def test_full_disk_is_refused_before_decoding(monkeypatch):
    write_images(PHOTOS, seed=4)
    usage = shutil.disk_usage(".")._replace(free=30 * 3 * 32 * 32 - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"its 30 images need .* Set NEXUS_BENCH_CACHE"):
        load_corpus()


def test_preprocessing_without_a_fixed_size_is_refused():
    write_images(PHOTOS)
    preprocessor = Preprocessor(lambda image: np.asarray(image).transpose(2, 0, 1), 3, None)
    with pytest.raises(InputError, match="does not give all images one size"):
        load_corpus(preprocessor=preprocessor)
