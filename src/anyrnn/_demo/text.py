"""Text files as documents of UTF-8 bytes."""

import math

# More than this is not read from a file: the demo would not get through it.
MAX_CHARACTERS = 16 << 20
# A file is cut into documents at the first paragraph's end behind this many bytes, or else at the second size.
DOCUMENT_BYTES, LONGEST_DOCUMENT = 500, 20_000
MAX_HELD_OUT = 30_000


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
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except OSError as error:
        raise UnusableText(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UnusableText(f"{path} is not UTF-8 text; save it as that")
    if not text.strip():
        raise UnusableText(f"{path} is empty")
    return text.encode()


def _cut(text: bytes) -> list[bytes]:
    documents, start = [], 0
    while start < len(text):
        gap = text.find(b"\n\n", start + DOCUMENT_BYTES, start + LONGEST_DOCUMENT)
        end = gap + 2 if gap >= 0 else start + LONGEST_DOCUMENT
        documents.append(text[start:end])
        start = end
    return documents
