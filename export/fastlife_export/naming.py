"""What the names of folders, files and arrays say about their content."""

import re

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "eval": "val",
    "evaluation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
PREFERRED = {"train": ("train",), "test": ("test", "val")}  # the splits that can serve, best first
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages"})
MASK_WORDS = frozenset({"mask", "masks", "label", "labels", "annotation", "annotations", "segmentation", "trimaps"})
FILLER_WORDS = IMAGE_WORDS | {"set", "data", "dataset", "split"}
GROUND_TRUTH = (["ground", "truth"], ["groundtruth"], ["gt"])
_WORD = re.compile(r"t10k|(?:train|test|val)(?=set|data)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")


def words(name: str) -> list[str]:
    """`TrainSet_2017` has the words train and set."""
    return [word.lower() for word in _WORD.findall(name)]


def split_of(name: str) -> str | None:
    return next((SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS), None)


def subject(name: str) -> list[str]:
    """The words that say more than the split: none for `train_images`, but tube for `test_tube`."""
    return [word for word in words(name) if word not in SPLIT_WORDS and word not in FILLER_WORDS]


def plain_split(name: str) -> str | None:
    """The split of a name that says nothing else."""
    return None if subject(name) else split_of(name)


def says_images(name: str) -> bool:
    return bool(words(name)) and set(words(name)) <= IMAGE_WORDS


def says_masks(name: str) -> bool:
    """`with_mask` does not."""
    return bool(subject(name)) and set(subject(name)) <= MASK_WORDS
