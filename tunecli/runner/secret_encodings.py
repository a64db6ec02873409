"""The forms in which the value of a secret can appear in a log or an error message."""

import base64
import html
import json
import os
import re
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote, urlsplit

#: A shorter value, such as a port or a rank, would be found in logs by chance.
MIN_SECRET_LENGTH = 6
#: A word of a secret that has this many characters is redacted when it appears alone.
_TOKEN = re.compile(r"""[^\s"'\\,;]{16,}""")
#: The characters left unescaped by: strict encoders, `quote`, JavaScript's `encodeURIComponent`,
#: and the encoders of whole URLs in requests, httpx and browsers.
_URL_SAFE_CHARACTERS = ("", "/", "!'()*", "!#$%&'()*+,/:;=?@[]")
_EXCEPTION_GROUP_DEPTHS = range(1, 5)


def list_encodings(value: str) -> list[str]:
    """Return each text that reveals the secret `value` or a part of it, without duplicates.

    Whitespace around `value` is ignored: it is usually the line ending of a file.
    """
    stripped = value.strip()
    if len(stripped) < MIN_SECRET_LENGTH:
        return []
    credentials = [stripped, *_find_url_passwords(stripped)]
    # Loggers, `pprint` and YAML indent or quote each line, and wrap long text between words.
    fragments = [line.strip() for line in stripped.splitlines()] + _TOKEN.findall(stripped)
    encodings = []
    for text in dict.fromkeys(credentials + fragments):
        if len(text) >= MIN_SECRET_LENGTH:
            encodings += _list_escaped_forms(text)
    for text in dict.fromkeys([value, *credentials]):
        if len(text) >= MIN_SECRET_LENGTH:
            encodings += _list_binary_forms(os.fsencode(text))
    for depth in _EXCEPTION_GROUP_DEPTHS:  # Covers lines too short to be redacted alone.
        encodings.append(stripped.replace("\n", f"\n{'  ' * depth}| "))
    return [text for text in dict.fromkeys(encodings) if len(text) >= MIN_SECRET_LENGTH]


def _find_url_passwords(value: str) -> list[str]:
    """Return the password of the URL `value`, as written and decoded: drivers print it alone."""
    with suppress(ValueError):
        password = urlsplit(value).password
        if password:
            return [password, unquote(password)]
    return []


def _list_escaped_forms(text: str) -> list[str]:
    # Twice, for example for a JSON body in the `repr` of an exception.
    literals = _list_string_literals(text)
    forms = [text, *literals]
    for literal in dict.fromkeys(literals):
        forms += _list_string_literals(literal)
    forms += _list_url_forms(os.fsencode(text))
    markup = html.escape(text)
    forms += [markup, markup.replace("&#x27;", "&#39;"), html.escape(text, quote=False)]
    # Between single quotes: `shlex.quote`, bash's `set -x`, and YAML or SQL. Then CSV.
    forms += [text.replace("'", escaped) for escaped in ("'\"'\"'", "'\\''", "''")]
    forms.append(text.replace('"', '""'))
    return forms


def _list_string_literals(text: str) -> list[str]:
    """Return `text` as it appears between the quotes of a Python or JSON string."""
    literals = []
    # `repr` escapes a single quote only if the enclosing string also has a double quote.
    for suffix in ("", '"'):
        end = -1 - len(suffix)
        literals.append(repr(text + suffix)[1:end])
        literals.append(ascii(text + suffix)[1:end])
        literals.append(repr(os.fsencode(text + suffix))[2:end])
    for ensure_ascii in (True, False):
        literal = json.dumps(text, ensure_ascii=ensure_ascii)[1:-1]
        literals += [literal, literal.replace("/", "\\/")]
    return literals


def _list_url_forms(data: bytes) -> list[str]:
    forms = []
    for safe in _URL_SAFE_CHARACTERS:
        for encoded in (quote(data, safe), quote_plus(data, safe)):
            lowercase = re.sub("%[0-9A-F]{2}", lambda match: match[0].lower(), encoded)
            forms += [encoded, lowercase, quote(encoded, safe="")]
    return forms


def _list_binary_forms(data: bytes) -> list[str]:
    """Return `data` in hexadecimal and Base64, alone or inside longer data such as `user:data`."""
    forms = [data.hex(), data.hex().upper()]
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        encoded_forms = [encode(data).decode()]
        for offset in range(3):
            # Base64 has 6 bits a character. Keep the characters that depend on `data` alone.
            start = (8 * offset + 5) // 6
            end = 8 * (offset + len(data)) // 6
            encoded_forms.append(encode(bytes(offset) + data).decode()[start:end])
        for encoded in encoded_forms:
            forms += [encoded, quote(encoded, safe="")]
    forms += base64.encodebytes(data).decode().split()  # Wrapped, as by the `base64` command.
    return forms
