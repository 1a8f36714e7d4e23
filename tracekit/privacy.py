"""Keeps secrets out of all that tracekit shows or stores, and home folders out of pages and Markdown."""

from __future__ import annotations

import re
from typing import Any

from tracekit.prose import printable

MASK = "***"

# Names such as pad_token and forward_pass end like those of credentials, and are none.
_LOOK_ALIKE = (
    r"(?<![a-z])(?:(?:pad|eos|eot|bos|unk|sep|cls|mask|special|image|video|audio|start|end|stop|next|first|last|per)"
    r"[-_ ]?token|(?:forward|backward|first|second|last)[-_]pass)"
)
_SECRET_NAME = (
    r"(?:token|secret|pass(?:word|wd|phrase)|[-_]pass|pwd|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private|account|auth|license|signing)[-_ ]?key(?:[-_]?id)?)"
    r"(?-i:(?:_[A-Z0-9]{1,20}){1,3})?"  # A variable's name may go on, as HF_TOKEN_WRITE does.
)
_QUOTE = r"""\\?['"]"""
# A value is quoted, or else ends where a command line, a URL or a list would end it.
_VALUE = r"""(?P<secret>(?<=')[^'\n]+|(?<=")(?:[^"\\\n]|\\[^"\n])+|[^\s'"\\,;&]+)"""
# A key has a long run of letters and digits, which the name of a weight or of a setting has not.
_LONG_WORD = r"(?P<secret>(?=[\w+/=-]{0,200}\d)(?=[\w+/=-]{0,40}?[a-z0-9]{12})[\w+/=-]{20,})"
_NO_SECRET = r"(?!(?:None|null|True|False)\b|\d{1,4}(?![\w:.!@#$%^*+-])|[=<\[])"
_NEXT_ARGUMENT = rf"(?:{_QUOTE}, ?| {{1,9}})(?:{_QUOTE})?"
_ASSIGNED = rf"(?:{_QUOTE})?\]?(?: provided)? {{0,9}}(?:[:=]|\.{{3,80}}) {{0,40}}(?:b?{_QUOTE})?"

# Each pattern's group `secret` is masked. One that has the group `harmless` only steps over a look-alike.
_SECRETS = (
    # A URL may have a password before its host, a signature in its query or, for a webhook, a key in its path.
    r"://(?P<secret>[^/\s]{1,500}|[^/\s:@]{1,200}:(?!\d{1,5}/)[^\s@]{1,500})@",
    r"(?:://|\burl: /)[^\s?]{0,2000}\?(?P<secret>[^\s'\"<>)]+)",
    r"(?:hooks\.slack\.com/|/api/webhooks/|api\.telegram\.org/bot)(?P<secret>[^\s'\"<>)]+)",
    # A name such as token marks its value as a secret, in a command line, a variable, a header or a printed object.
    rf"""(?:authorization|cookie){_ASSIGNED}(?P<secret>[^'"\n]+)""",
    rf"(?P<harmless>{_LOOK_ALIKE}|(?-i:PWD)=/)|{_SECRET_NAME}{_ASSIGNED}{_NO_SECRET}{_VALUE}",
    rf"(?P<harmless>--{_LOOK_ALIKE})|--[\w.-]{{0,60}}?{_SECRET_NAME}{_NEXT_ARGUMENT}(?!-){_VALUE}",
    rf"auth ?= ?\({_QUOTE}[\w.@-]{{1,80}}{_NEXT_ARGUMENT}{_VALUE}",
    rf"(?:(?:key|sig|signature)(?:{_ASSIGNED}|{_NEXT_ARGUMENT})|\b(?:login|bearer|token){_NEXT_ARGUMENT}){_LONG_WORD}",
    rf"(?<![\w-])(?:-u|--user){_NEXT_ARGUMENT}[\w.@-]{{1,80}}:{_VALUE}",
    rf"\b(?:login|sshpass)\b[^\n]{{0,200}}?(?<![\w-])-p{_NEXT_ARGUMENT}{_VALUE}",
    # These issuers give their keys a prefix: Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Weights & Biases,
    # Slack, Google and AWS. The last two are a JSON web token and a PEM key.
    r"(?-i:\b(?P<secret>(?:hf|gh[pousr])_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|sk-|wandb_v1_|xox[a-z]-|AIza|ya29\.)"
    r"[\w.-]{20,}|A[KS]IA[A-Z0-9]{16}\b|(?<!-)eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*))",
    r"PRIVATE KEY-----(?P<secret>(?:[\w+/=\s]|\\n){40,})",
)
# Nearly all text holds none of these, and is then not searched. The patterns are compiled only when first needed.
_HINT = re.compile(
    r"""(?x)
    :// | url:[ ]/ | webhooks/ | hooks\.slack | /bot | -u[ '"\\] | --user | key--
    | (?:token|secret|pass(?:word|wd|phrase)?|pwd|credentials?|auth(?:orization)?|cookie
        |key|sig(?:nature)?|login|bearer)
      (?:[-_]?id|(?:_[a-z0-9]{1,20}){1,3})? (?:[ ='"\\\]]|:[^:])
    | \b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|wandb_v1_|xox|aiza|ya29\.|a[ks]ia|eyj)[\w.-]{8}
    """
)

_PACKAGE_ROOT = re.compile(r"^(?:.*/)?(?:site|dist)-packages/|^.*/(?:lib/python[\d.]+t?|Lib)/")
_HOME = re.compile(r"^(?:.*/)?(?:home\w?|Users|users)/[^/]+(?:/|$)|^/root(?:/|$)|^~[^/]*/")
# These are the system's own, and advice names them.
_SYSTEM_PATH = re.compile(r"/(?:dev|proc|sys|etc)/")
_PATH_IN_TEXT = re.compile(
    r"""(?x)
    (?: (?<![\w./*~)\]>}-])(?<!:(?=//)) | (?<=-[IL]) | (?<=:///) )  # It may follow a compiler's flag, but no host.
    (?: (?:[A-Za-z]:)? [\\/]+Users[\\/]+[^\\/:'"\n]{1,60}(?=[\\/])  # Off Linux, a name may have spaces.
      | (?:[A-Za-z]:|file:|~\w*|\.\.|\\\\\w+)(?=[\\/])
      | (?=/)
    )
    (?: [\\/]+ [\w.@+=~%-]+ ){1,60}
    """
)


def without_secrets(document: Any, is_secret: bool = False) -> Any:
    """Returns a copy of a JSON value in which each text is masked, and wholly so under a key that names a secret."""
    if isinstance(document, dict):
        return {key: without_secrets(value, is_secret or is_secret_name(str(key))) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return [without_secrets(item, is_secret) for item in document]
    if not isinstance(document, str):
        return document
    return MASK if is_secret else masked(document)


def without_origin(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a transformers config without the folders that it and its parts were loaded from."""
    kept = ((key, value) for key, value in config.items() if key != "_name_or_path")
    return {key: without_origin(value) if isinstance(value, dict) else value for key, value in kept}


def masked(text: str) -> str:
    """Returns the text with *** in place of each token, password and URL's signature."""
    if not _HINT.search(text.lower()):
        return text
    for pattern in _SECRETS:
        text = re.sub(pattern, _without_secret, text, flags=re.IGNORECASE)
    return text


def is_secret_name(name: str) -> bool:
    """Tells whether a setting of this name holds a credential."""
    return bool(re.search(rf"(?:{_SECRET_NAME}|(?:api|access)[-_]?keys|secrets|passwords)$", name, re.IGNORECASE))


def shareable(text: str) -> str:
    """Returns the text for a page or a pull request: printable, and with no path that shows where it was made."""
    return printable(_PATH_IN_TEXT.sub(_shortened, text) if "/" in text or "\\" in text else text)


def short_path(path: str, project: str | None = None) -> str:
    """Returns a path from its package's root or from `project`. Of any other absolute path, only the name is left."""
    path = re.sub(r"[\\/]+", "/", path)
    if root := _PACKAGE_ROOT.match(path):
        return path[root.end() :]
    home = _HOME.match(path)
    if project and path.startswith(f"{project}/") and not (home and home.end() > len(f"{project}/")):
        return path.removeprefix(f"{project}/")
    if _HOME.fullmatch(path):
        return "~"
    is_absolute = bool(re.match(r"/|[A-Za-z]:/|file:", path))
    return f".../{path.rpartition('/')[2]}" if is_absolute or home else path


def _shortened(match: re.Match[str]) -> str:
    # One name after a slash is a folder of the root, or a unit, as in "ms /step".
    is_one_name = len(re.findall(r"[\\/]+", match[0])) == 1 and not _HOME.match(match[0])
    return match[0] if is_one_name or _SYSTEM_PATH.match(match[0]) else short_path(match[0])


def _without_secret(match: re.Match[str]) -> str:
    if match["secret"] is None:
        return match[0]
    start, end = (position - match.start() for position in match.span("secret"))
    return match[0][:start] + MASK + match[0][end:]
