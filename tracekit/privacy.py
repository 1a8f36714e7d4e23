"""Keeps secrets out of all that tracekit shows or stores, and home folders out of what is made to be posted."""

from __future__ import annotations

import re

MASK = "***"

# A language model's own tokens are no credentials.
_MODELS_TOKEN = (
    r"(?:pad|eos|eot|bos|unk|sep|cls|mask|special|image|video|audio|start|end|stop"
    r"|next|new|first|last|per|unexpected|invalid)[-_ ]?token"
)
_SECRET_NAME = (
    r"(?:token|secret|pass(?:word|wd|phrase)|[-_]pass|[-_]pwd|credentials?|authorization|cookie"
    r"|(?:api|access|secret|private|account|auth|license|signing)[-_ ]?key(?:[-_]?id)?)"
)
_QUOTE = r"""\\?['"]"""
# A value is quoted, or else ends where a command line, a URL or a list would end it.
_VALUE = r"""(?P<secret>(?<=')[^'\n]+|(?<=")(?:[^"\\\n]|\\[^"\n])+|(?:(?:bearer|basic|token) )?[^\s'"\\,;&]+)"""
_LONG_WORD = r"(?P<secret>(?=[\w+/=.-]{0,200}\d)[\w+/=.-]{20,})"
_NEXT_ARGUMENT = rf"(?:{_QUOTE}, ?| {{1,9}})(?:{_QUOTE})?"
_ASSIGNED = rf"(?:{_QUOTE})?\]? {{0,9}}[:=] {{0,40}}(?:b?{_QUOTE})?"

# Each pattern's group `secret` is masked. One that has the group `harmless` only steps over a look-alike.
_SECRETS = (
    # A URL may have a password before its host, a signature in its query or, for a webhook, a key in its path.
    r"://(?P<secret>[^/\s]{1,2000})@",
    r"(?:://|\burl: /)[^\s?]{0,2000}\?(?P<secret>[^\s'\"<>)]+)",
    r"(?:hooks\.slack\.com/|/api/webhooks/|api\.telegram\.org/bot)(?P<secret>[^\s'\"<>)]+)",
    # A name says that its value is one, in a command line, a variable, a header or a printed object.
    rf"(?P<harmless>{_MODELS_TOKEN})|{_SECRET_NAME}{_ASSIGNED}(?!(?:None|null|True|False)\b|\d{{1,6}}\b|=){_VALUE}",
    rf"(?P<harmless>--{_MODELS_TOKEN})|--[\w.-]{{0,60}}?{_SECRET_NAME}{_NEXT_ARGUMENT}(?!-){_VALUE}",
    rf"(?:(?:key|sig|signature)(?:{_ASSIGNED}|{_NEXT_ARGUMENT})|\b(?:login|bearer|token){_NEXT_ARGUMENT}){_LONG_WORD}",
    rf"(?<![\w-])(?:-u|--user){_NEXT_ARGUMENT}[\w.@-]{{1,80}}:{_VALUE}",
    rf"\b(?:login|sshpass)\b[^\n]{{0,200}}?(?<![\w-])-p{_NEXT_ARGUMENT}{_VALUE}",
    # These issuers give their keys a prefix: Hugging Face, GitHub, GitLab, OpenAI and Anthropic, Weights & Biases,
    # Slack, Google and AWS. The last two are a JSON web token and a PEM key.
    r"(?-i:\b(?P<secret>(?:hf|gh[pousr])_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|sk-|wandb_v1_|xox[a-z]-|AIza|ya29\.)"
    r"[\w.-]{20,}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*))",
    r"PRIVATE KEY-----(?P<secret>(?:[\w+/=\s]|\\n){40,})",
)
# Nearly all text holds none of these, and is then not searched. The patterns are compiled only when first needed.
_HINT = re.compile(
    r"://|url: /|token|secret|pass|pwd|credential|authorization|cookie|key|sig|login|bearer|-u\b|--user"
    r"|hf_|gh[pousr]_|github_pat_|glpat-|sk-|wandb_v1_|xox|aiza|ya29\.|a[ks]ia|eyj"
)
# No pattern can match a bare name, such as a function's or a kernel's, unless it is as long as a key.
_BARE_NAME = re.compile(r"(?:[A-Za-z0-9]{0,19}(?:[_./]|::|$))*")


def masked(text: str) -> str:
    """Returns the text with *** in place of each token, password and URL's signature."""
    if not _HINT.search(text.lower()) or _BARE_NAME.fullmatch(text):
        return text
    for pattern in _SECRETS:
        text = re.sub(pattern, _without_secret, text, flags=re.IGNORECASE)
    return text


def is_secret_name(name: str) -> bool:
    """Tells whether a setting of this name holds a credential."""
    return bool(re.search(rf"{_SECRET_NAME}$", name, re.IGNORECASE))


def _without_secret(match: re.Match[str]) -> str:
    if match["secret"] is None:
        return match[0]
    start, end = (position - match.start() for position in match.span("secret"))
    return match[0][:start] + MASK + match[0][end:]
