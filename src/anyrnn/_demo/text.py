"""Text files as documents of UTF-8 bytes."""

import codecs
import math
import re

# More than this is not read from a file: the demo would not get through it.
MAX_BYTES = 16 << 20
# A file is cut into documents at the first paragraph's end behind this many bytes, or else at the second size.
DOCUMENT_BYTES, LONGEST_DOCUMENT = 500, 20_000
MAX_HELD_OUT = 30_000

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class UnusableText(Exception):
    pass


def read_documents(paths: list[str]) -> list[bytes]:
    if not paths:
        from pydoc_data.topics import topics

        return [topic.encode() for topic in dict.fromkeys(topics.values())]
    return [document for path in paths for document in _cut(_read(path))]


def hold_out(documents: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Sets a tenth aside: whole documents where there are enough, and else the end of each."""
    if len(documents) >= 10:
        chosen = set(range(5, len(documents), 10))
        training = [document for index, document in enumerate(documents) if index not in chosen]
        held_out = [documents[index] for index in sorted(chosen)][: MAX_HELD_OUT // 500]
        return training, [document[: MAX_HELD_OUT // len(held_out)] for document in held_out]
    cuts = [math.ceil(0.9 * len(document)) for document in documents]
    ends = [document[cut:] for document, cut in zip(documents, cuts) if cut < len(document)]
    return [document[:cut] for document, cut in zip(documents, cuts)], ends


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise UnusableText(f"cannot read {path}: {error.strerror}") from error
    text = re.sub("\r\n?", "\n", _decode(data))
    if not text.strip():
        raise UnusableText(f"{path} is empty")
    return text.encode()


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    # Without a mark, UTF-16 shows in the zero half of its spaces and Latin letters.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(len(data) // 20, 4 * min(even, odd)):
        return data.decode("utf-16-be" if even > odd else "utf-16-le", errors="replace")
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < MAX_BYTES)
    except UnicodeDecodeError:
        # Any other encoding trains as well like this, though its sample shows Western letters.
        return data.decode("cp1252", errors="replace")


def _cut(text: bytes) -> list[bytes]:
    documents, start = [], 0
    while start < len(text):
        gap = text.find(b"\n\n", start + DOCUMENT_BYTES, start + LONGEST_DOCUMENT)
        end = gap + 2 if gap >= 0 else start + LONGEST_DOCUMENT
        documents.append(text[start:end])
        start = end
    return documents
