"""Takes secrets out of text. The time that it needs grows in step with the text's length."""

from __future__ import annotations

import re

from stepsignal.support.words import is_secret

MASK = "***"
# These are compiled at first use, to keep the import quick.
_AFTER_SCHEME = r"://((?:(?!://)\S)*)"
_QUERY = r"(?:(?![,;|]\w{1,16}://)\S)*"  # it ends where the next URL of a list begins
_NAME = r"(?<![\w.-])([\w.-]+)"
# A name is followed by an equals sign, is a quoted key, or is an option of a command line.
_NAMED_VALUE = rf"""{_NAME}(?:['"]?\s*=|['"]\s*:)\s*|(?<!\S)(--[\w.-]+)\s+(?!--)"""
_VALUE = r""""[^"]*"?|'[^']*'?|(?:(?:Bearer|Basic) +)?\S+"""
_FIELD = rf"""{_NAME}['"]?\s*[=:]"""


def masked(text: str) -> str:
    """Mask the user and the query of each URL, and the value in ``token=value`` and the like."""
    if "://" in text:
        text = _without_queries(re.sub(_AFTER_SCHEME, _without_user, text))
    return _without_values(text) if "=" in text or ":" in text or "--" in text else text


def masked_fields(text: str) -> str:
    """Mask an object's text from its first secret field on, since the field's end is unknown."""
    for field in re.finditer(_FIELD, text):
        if is_secret(field[1]):
            return text[: field.end()] + MASK
    return text


def is_secret_option(item: object) -> bool:
    """Whether an item of a command line, such as "--token", is followed by a secret."""
    return isinstance(item, str) and bool(re.fullmatch(r"--[\w.-]+", item)) and is_secret(item)


def _without_user(url: re.Match[str]) -> str:
    rest = url[1]
    authority = rest.partition("/")[0]
    may_have_password = ":" in authority  # which may hold any character
    end = (rest if may_have_password else authority).rfind("@")
    if end < 0:
        return url[0]
    # If the at sign lies in a query, then so does all that follows it.
    return f"://{MASK}" if "?" in rest[:end] else f"://{MASK}{rest[end:]}"


def _without_queries(text: str) -> str:
    def within_word(word: re.Match[str]) -> str:
        before, scheme, rest = word[0].partition("://")
        return before + scheme + re.sub(rf"\?{_QUERY}", f"?{MASK}", rest)

    return re.sub(r"\S+", within_word, text)


def _without_values(text: str) -> str:
    parts: list[str] = []
    done, value_pattern = 0, re.compile(_VALUE)
    for name in re.finditer(_NAMED_VALUE, text):
        is_wanted = name.start() >= done and is_secret(name[1] or name[2])
        value = value_pattern.match(text, name.end()) if is_wanted else None
        if value is not None:
            quote = value[0][0] if value[0][0] in "'\"" else ""
            parts += text[done : name.end()], quote + MASK + quote
            done = value.end()
    return "".join([*parts, text[done:]])
