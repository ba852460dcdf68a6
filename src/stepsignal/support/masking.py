"""Masks secrets in text, in a time that is linear in the text's length."""

from __future__ import annotations

import re

from stepsignal.support.words import is_secret

MASK = "***"
# These patterns are compiled at first use, to keep the import quick.
_SCHEME = r"://|(?<=\w\w):/"  # a pathlib.Path has lost one of the slashes
_AFTER_SCHEME = rf"({_SCHEME})((?:(?!://)\S)*)"
_QUERY = r"\?(?:(?![,;|]\w{1,16}://)\S)*"  # it ends where the next URL of a list begins
_NAME = r"(?<![\w.-])([\w.-]+)"
# A name is followed by an equals sign or a colon, or is an option of a command line.
_NAMED_VALUE = rf"""{_NAME}(?:['"]?\]?\s*=|['"]\s*:|:\s)\s*|(?<!\S)(--[\w.-]+)\s+(?!--)"""
# Where a value in brackets ends cannot be told, so all that follows belongs to it.
_VALUE = r"""(?s)"(?:\\.|[^"])*"?|'(?:\\.|[^'])*'?|[\[({].*|(?:(?:Bearer|Basic|Token) +)?\S+"""
_FIELD = rf"""{_NAME}['"]?\s*[=:]"""


def masked(text: str) -> str:
    """Mask the user and the query of each URL, and the value in ``token=value`` and the like."""
    if ":/" in text:
        text = _without_queries(re.sub(_AFTER_SCHEME, _without_user, text))
    text = re.sub(r"\bBearer +\S+", f"Bearer {MASK}", text) if "Bearer " in text else text
    return _without_values(text) if "=" in text or ":" in text or "--" in text else text


def masked_fields(text: str) -> str:
    """Mask an object's text from its first secret field on, since the field's end is unknown."""
    for field in re.finditer(_FIELD, text):
        if is_secret(field[1]):
            return text[: field.end()] + MASK
    return text


def is_secret_option(item: object) -> bool:
    """Return whether an item of a command line, such as "--token", is followed by a secret."""
    return isinstance(item, str) and bool(re.fullmatch(r"--[\w.-]+", item)) and is_secret(item)


def _without_user(url: re.Match[str]) -> str:
    scheme, rest = url.groups()
    authority = rest.partition("/")[0]
    may_have_password = ":" in authority  # a password may hold any character, also a slash
    end = (rest if may_have_password else authority).rfind("@")
    if end < 0:
        return url[0]
    # If the at sign lies in a query, then so does all that follows it.
    return scheme + MASK + ("" if "?" in rest[:end] else rest[end:])


def _without_queries(text: str) -> str:
    def within_word(word: re.Match[str]) -> str:
        before, *rest = re.split(f"({_SCHEME})", word[0], maxsplit=1)
        return before + re.sub(_QUERY, f"?{MASK}", "".join(rest))

    return re.sub(r"\S+", within_word, text)


def _without_values(text: str) -> str:
    parts: list[str] = []
    done = 0
    value_pattern = re.compile(_VALUE)
    for name in re.finditer(_NAMED_VALUE, text):
        is_wanted = name.start() >= done and is_secret(name[1] or name[2])
        value = value_pattern.match(text, name.end()) if is_wanted else None
        if value is not None:
            quote = value[0][0] if value[0][0] in "'\"" else ""
            parts += text[done : name.end()], quote + MASK + quote
            done = value.end()
    return "".join([*parts, text[done:]])
