"""Finding the personal data in labels, and replacing people's names in their text."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from urllib.parse import unquote

from facenym.pipelines.datasets.vocabulary import is_generic_text, is_generic_word
from facenym.vault.pseudonyms import WORD_PATTERN, fold_word, split_words

_PERSON_FIELDS_TEXT = """
actor annotatedby annotator artist author authors celebrity contact contributor contributors createdby creator
displayname email familyname firstname flickrid fullname givenname identity labeler labeller lastname name owner
participant patient person personname photographer reviewer speaker subject subjectname surname updatedby user
username who
"""
_PERSON_FIELDS = frozenset(_PERSON_FIELDS_TEXT.split())
_SENSITIVE_FIELD_PATTERN = re.compile(r"gps.*|geo(location|tag)|.*(lat|long)itude|lat|lon|lng|(face)?embeddings?")
_EMAIL_PATTERN = re.compile(r"(?<![\w.+-])([\w.+-]+@[\w-]+(?:\.[\w-]+)+)")
_EMBEDDED_IMAGE_PATTERN = re.compile(r"\s*(data:image/|(/9j/|UklGR|R0lGOD)[\w+/]{48}|iVBORw0KGgo)")
"""A data URL, or the Base64 of a JPEG, WebP, GIF or PNG."""
_NAME_SEPARATOR_PATTERN = re.compile(r"[ _'’-]?|[.,][ _]?")  # noqa: RUF001 - the typographic apostrophe
_FIELD_CACHE_SIZE = 1024
_MAX_NAME_WORDS = 12
_MIN_NAME_PART_LENGTH = 3

type _Span = tuple[int, int]


@lru_cache(_FIELD_CACHE_SIZE)
def is_sensitive_field(field_name: str) -> bool:
    """Return whether a field called `field_name` holds a geographic position, or an embedding of the real face."""
    return bool(_SENSITIVE_FIELD_PATTERN.fullmatch("".join(split_words(field_name))))


@lru_cache(_FIELD_CACHE_SIZE)
def is_person_field(field_name: str) -> bool:
    """Return whether a field called `field_name` holds a person, such as `annotator` or `person_name`."""
    return "".join(split_words(field_name)) in _PERSON_FIELDS


class NameScrubber:
    """Replaces names in any spelling, such as `Jane_Doe`, `jane doe` or `JaneDoe`.

    `pseudonyms` has those of the renamed directories and files by their names, and `person_names` are the vault's.
    `issue_pseudonym` returns the pseudonym of any other text.
    """

    def __init__(
        self, pseudonyms: Mapping[str, str], person_names: Iterable[str], issue_pseudonym: Callable[[str], str]
    ):
        self._issue_pseudonym, self._pseudonyms = issue_pseudonym, pseudonyms
        self._known_names: dict[str, str] = {}
        self._name_parts: set[str] = set()
        person_names = sorted(person_names)
        for name in [*(name for name in pseudonyms if not is_generic_text(name)), *person_names]:
            if not (folded := "".join(split_words(name))).isdigit():
                self._known_names.setdefault(folded, name)
        for name in pseudonyms:
            for start, end in _find_capitalized_runs(name):  # the "Jane_Doe" of "Jane_Doe_0001"
                self._known_names.setdefault("".join(split_words(name[start:end])), name[start:end])
                self._name_parts.update(split_words(name[start:end]))
        self._name_parts.update(word for name in person_names for word in split_words(name))
        self._name_parts = {x for x in self._name_parts if len(x) >= _MIN_NAME_PART_LENGTH and not is_generic_text(x)}

    def scrub_known_names(self, text: str) -> str:
        """Return `text` without the full names of known people, directories and files."""
        words, spans, index = [*WORD_PATTERN.finditer(text)], [], 0
        folded_words = [fold_word(word[0]) for word in words]
        while index < len(words):
            for end in range(min(index + _MAX_NAME_WORDS, len(words)), index, -1):
                candidate = "".join(folded_words[index:end])
                # A file called "a.jpg" must not replace that word in every caption.
                is_distinctive = len(candidate.encode()) >= _MIN_NAME_PART_LENGTH or end - index == len(words)
                if is_distinctive and candidate in self._known_names:
                    spans.append((words[index].start(), words[end - 1].end()))
                    index = end - 1
                    break
            index += 1
        return self._replace_spans(text, spans)

    def scrub_text(self, text: str) -> str:
        """Return `text` without known names, their capitalized parts, probable names, email addresses or images."""
        if _EMBEDDED_IMAGE_PATTERN.match(text):
            return ""
        if (decoded := unquote(text)) != text:
            scrubbed = self._scrub_decoded_text(decoded)
            return text if scrubbed == decoded else scrubbed
        return self._scrub_decoded_text(text)

    def scrub_person(self, text: str) -> str:
        """Return the pseudonym of `text`, the value of a field that holds a person. Numbers and `unknown` stay."""
        return self.scrub_known_names(text) if is_generic_text(text) else self._get_pseudonym(text.strip())

    def _scrub_decoded_text(self, text: str) -> str:
        parts = enumerate(_EMAIL_PATTERN.split(text))  # the odd parts are addresses
        text = "".join(self._get_pseudonym(x) if index % 2 else self.scrub_known_names(x) for index, x in parts)
        text = self._replace_spans(text, _find_capitalized_runs(text))
        words = WORD_PATTERN.finditer(text)
        return self._replace_spans(
            text, [word.span() for word in words if word[0][0].isupper() and fold_word(word[0]) in self._name_parts]
        )

    def _get_pseudonym(self, text: str) -> str:
        name = text if text in self._pseudonyms else self._known_names.get("".join(split_words(text)), text)
        return self._pseudonyms.get(name) or self._issue_pseudonym(name)

    def _replace_spans(self, text: str, spans: Iterable[_Span]) -> str:
        parts, position = [], 0
        for start, end in spans:
            parts += [text[position:start], self._get_pseudonym(text[start:end])]
            position = end
        return "".join([*parts, text[position:]])


def _find_capitalized_runs(text: str) -> list[_Span]:
    """Return the spans of two or more adjacent capitalized words outside the vocabulary, with any initials between."""
    runs: list[list[re.Match[str]]] = []
    words = WORD_PATTERN.finditer(text)
    for is_name, group in groupby(words, lambda word: word[0].istitle() and not is_generic_word(fold_word(word[0]))):
        for index, word in enumerate(group if is_name else ()):
            if index and _NAME_SEPARATOR_PATTERN.fullmatch(text, runs[-1][-1].end(), word.start()):
                runs[-1].append(word)
            else:
                runs.append([word])
    return [(run[0].start(), run[-1].end()) for run in runs if sum(len(word[0]) > 1 for word in run) > 1]
