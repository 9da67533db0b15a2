"""Tells credentials from other text, and keeps them out of what is shown and stored."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from urllib.parse import quote, unquote

_PASSWORD_ENDINGS, _PASSWORD_WORDS = "passw(or)?d|passphrase", "pwd|pw"
_TOKEN_ENDINGS = "token|secret|(api|access|secret|private)_?key"
_TOKEN_WORDS = "pass|auth|authorization|bearer|jwt|creds|credentials?"
_SIG = "sig|signature"
CREDENTIAL_WORDS = f"{_PASSWORD_ENDINGS}|{_PASSWORD_WORDS}|{_TOKEN_ENDINGS}|{_TOKEN_WORDS}|{_SIG}"
"""How a credential's name ends, for a check outside Python. It omits pat, which ends compat."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(rf"\w*({_PASSWORD_ENDINGS})|{_PASSWORD_WORDS}")
_CREDENTIAL = re.compile(rf"\w*({_TOKEN_ENDINGS})|{_TOKEN_WORDS}|pat")
_KINDS_OF_KEY = re.compile(
    r"api|access|account|app|client|deploy|encryption|license|master|private|service|signing|ssh"
    r"|subscription"
)
# A tokenizer's tokens, as in EOS_TOKEN.
_KINDS_OF_TEXT_TOKEN = re.compile(
    r"[be]o[a-z]|sos|pad|padding|unk|unknown|oov|sep|separator|cls|class|mask|blank|start|end|stop"
    r"|special|image|lang|language|prefix|placeholder|delimiter"
)
# The last word of a name that says something about a credential, as in PASSWORD_FILE.
_ABOUT = re.compile(
    r"file|path|dir|folder|sock|url|uri|endpoint|host|port|name|env|var|variable|column|col|field"
    r"|type|mode|method|provider|user|username|limit|size|length|len|count|dim|index|ids?|ttl"
    r"|timeout|model|pattern|level|pool|pooling|mixer|dropout|descriptor|fd"
)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{16,}|[A-Za-z]{20,}|[\da-f]{8}(-[\da-f]{4}){3}")
_COMMON = re.compile(r".{,7}|[A-Za-z]{,15}|[\d.]{,15}|[a-z]{,8}[-_][a-z]{,8}")

LOGIN = re.compile(r"(?<=://)[^/\s]*@")
"""The user and password of an address, with the @ after them."""
_IN_ADDRESS = re.compile(r"://[^/\s:]*:([^/\s]+)@|://([\w-]{20,})@")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{1,80})=(?=([^&;\s'\"]{0,4095}[^&;,)\s'\"]))")
_SIGNATURE = re.compile(rf"[\w-]*({_SIG})", re.IGNORECASE)
# A variable, a template or a mask, in the place of a credential.
_STAND_INS = ("$", "{", "***")
# Masking a shorter value would garble ordinary words and numbers.
_SHORTEST = 6

_declared: set[str] = set()


def declare_secret(variables: Iterable[str]) -> None:
    """From now on this process takes these variables for credentials, whatever their names."""
    _declared.update(variables)
    _masked.cache_clear()


def is_secret_name(name: str) -> bool:
    """Whether a variable or an argument of this name may hold a credential."""
    return _kind(name) is not None


def is_password_name(name: str) -> bool:
    """Whether every value under this name is a credential, even a plain word or a number."""
    return _kind(name) == "password"


def is_secret(name: str, value: str) -> bool:
    """Whether `value`, under this name, is a credential. LABEL_KEY=labels is not one."""
    match _kind(name):
        case "password":
            return bool(value)
        case "credential":
            is_text = value.startswith(("<", "[", "__")) or not value.isascii()
            return len(value) >= _SHORTEST and not is_text and not os.path.exists(value)  # noqa: PTH110
        case "key":
            return bool(_RANDOM.search(value)) and not re.search(r"/.*\.\w{1,8}$", value)
    return False


def secret_variables() -> dict[str, str]:
    """The variables of the environment that are credentials, or hold one in an address."""
    return {
        name: value
        for name, value in os.environ.items()
        if is_secret(name, value) or credentials_in(value)
    }


def distinctive_secrets(used_by: str = "") -> dict[str, str]:
    """Credentials that no file holds by chance, each with its variable.

    A password such as "postgres" is also a word in a vocabulary, so it counts only if the text
    `used_by` names its variable.
    """
    found = {}
    for name, value in secret_variables().items():
        is_used = re.search(rf"\$\{{{re.escape(name)}[:}}]", used_by)
        parts = [value] if is_secret(name, value) else credentials_in(value)
        for secret in [*parts, *filter(lambda user: ":" in user, LOGIN.findall(value))]:
            if len(secret) >= _SHORTEST and (is_used or not _COMMON.fullmatch(secret)):
                found[secret] = name
    return found


def credentials_in(text: str) -> list[str]:
    """The passwords, tokens and signatures of the addresses and connection strings in `text`."""
    found = [password or token for password, token in _IN_ADDRESS.findall(text)]
    found += [each[2] for each in _assigned(text)]
    return [each for each in found if not each.startswith(_STAND_INS)]


def without_credentials(text: str) -> str:
    """Drop the user and password of each address in `text`, and mask all other credentials."""
    masked = _masked(tuple(os.environ.items()))
    # An address that is secret as a whole would not be found once a part of it has gone.
    for address in (each for each in masked if "://" in each):
        text = text.replace(address, "***")
    text = LOGIN.sub("", text)
    for each in reversed(_assigned(text)):
        text = f"{text[: each.start(2)]}***{text[each.end(2) :]}"
    for secret in masked:
        text = text.replace(secret, "***")
    return text


def public_url(url: str) -> str:
    """`url` without its credentials and its query, where signed addresses keep theirs."""
    return without_credentials(url).partition("?")[0]


@contextmanager
def redacting() -> Iterator[None]:
    """Take credentials out of an error's message, before a library records it."""
    try:
        yield
    except Exception as error:
        if (text := without_credentials(str(error))) != str(error):
            error.args = (text,)
        raise


def spellings(secret: str) -> set[str]:
    """The secret as it is, percent-encoded and percent-decoded."""
    return {secret, unquote(secret), quote(secret, safe="", errors="surrogateescape")}


def _assigned(text: str) -> list[re.Match[str]]:
    """Each `name=value` in `text` whose value is a credential."""
    found: list[re.Match[str]] = []
    for each in _ASSIGNMENT.finditer(text):
        name, value = each.groups()
        secret = is_secret(name, value) or ("://" in text and _SIGNATURE.fullmatch(name))
        inside_last = found and each.start() < found[-1].end(2)
        if secret and not inside_last and not value.startswith(_STAND_INS):
            found.append(each)
    return found


def _kind(name: str) -> str | None:
    words = [word.lower() for word in _WORD.findall(name)]
    if name in _declared or words[-3:] == ["access", "key", "id"]:
        return "credential"
    if not words or name in ("PWD", "OLDPWD") or _ABOUT.fullmatch(words[-1]):
        return None
    # In front, pw is short for pointwise, as in pw_kernel.
    if any(map(_PASSWORD.fullmatch, words[1:] if words[0] == "pw" and words[1:] else words)):
        return "password"
    for before, word in zip(["", *words], words, strict=False):
        if word == "token" and _KINDS_OF_TEXT_TOKEN.fullmatch(before):
            return None
        if _CREDENTIAL.fullmatch(word) or (word == "key" and _KINDS_OF_KEY.fullmatch(before)):
            return "credential"
    return "key" if "key" in words else None


@lru_cache(maxsize=1)
def _masked(variables: tuple[tuple[str, str], ...]) -> list[str]:
    """The values to mask. The longest come first, because one may contain another."""
    # Masking too much only blurs a message, so here the name decides.
    found = {value for name, value in variables if is_secret_name(name)}
    found.update(*(credentials_in(value) for _, value in variables))
    long = [value for value in found if len(value) >= _SHORTEST]
    return sorted(set().union(*map(spellings, long)), key=len, reverse=True)
