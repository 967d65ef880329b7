"""The words that describe a data set's structure and classes, and so are not treated as names."""

from facenym.vault.pseudonyms import split_words

_LAYOUT = """
action all ann anno annotated annotation annotations anns batch captions class classes coco data dataset datasets
default devkit eval fold frame frames image images img imgs instances jpeg jpegimages keypoints label labels layout
main mask masks names obj object objects panoptic part photo photos query gallery segmentation set sets split stuff
subset test testing train training trainval val valid validation video videos voc vocdevkit yolo yolov dsc dscn pxl
"""
_CLASSES = """
adult aeroplane airplane and angry baby back background bangs beard bicycle bird blond blurred blurry boat body bottle
boy bus car cat chair contempt correct cow diningtable disgust dog ear earrings eye eyeglasses eyes face faces fake
false fear female front frontal girl glasses hair hand happy hard hat head helmet horse human incorrect large left light
makeup male man medium men motorbike motorcycle mouth mustache negative neutral no none nose not occluded of open other
pedestrian people person persons phone plant positive pottedplant profile real rear rider right sad safety sheep side
sign small smile smiling sofa sunglasses surprise surprised the traffic tree true truck truncated tvmonitor unknown
unspecified vehicle vest visible wearing with without woman women worn yes
"""
_GENERIC_WORDS = frozenset((_LAYOUT + _CLASSES).split())
_CAPITALIZED_DIRECTORIES_TEXT = """
Action Annotations ImageSets Images JPEGImages Labels Layout Main Segmentation SegmentationClass SegmentationObject
Test Train VOC2007 VOC2012 VOCdevkit Validation
"""
_CAPITALIZED_DIRECTORIES = frozenset(_CAPITALIZED_DIRECTORIES_TEXT.split())
_MAX_LAYOUT_NUMBER_DIGITS = 4
"""As in train2017. A longer number may identify someone."""


def is_generic_word(word: str) -> bool:
    """Return whether the folded `word` is in the vocabulary."""
    return word in _GENERIC_WORDS


def is_generic_text(text: str) -> bool:
    """Return whether `text` has only numbers and words of the vocabulary."""
    return all(word.isdigit() or word in _GENERIC_WORDS for word in split_words(text))


def is_layout_name(name: str) -> bool:
    """Return whether the directory or label file `name` is a split, a class or part of a format, such as `val2017`.

    A capitalized word is not, since `Val` and `Man` are also people's names.
    """
    words = split_words(name)
    return name in _CAPITALIZED_DIRECTORIES or (
        name.islower()
        and is_generic_text(name)
        and all(len(word) <= _MAX_LAYOUT_NUMBER_DIGITS for word in words if word.isdigit())
    )
