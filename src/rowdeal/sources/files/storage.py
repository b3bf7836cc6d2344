"""What `storage_options` mean, for every format, and how their secrets stay out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

Options = Mapping[str, Any] | None

# Our name for each setting, then how fsspec, object_store, boto3 and pyarrow spell it.
_SHARED = {
    "endpoint": ("endpoint_url", "endpoint_override", "base_url"),
    "anonymous": ("anon", "skip_signature"),
    "scheme": (),
    "use_ssl": (),
    "allow_http": (),
}
_SPELLINGS = {
    "s3": {
        "access_key_id": ("key", "access_key", "username"),
        "secret_access_key": ("secret", "secret_key", "password"),
        "session_token": ("token",),
        "region": ("region_name", "default_region"),
        "virtual_hosted_style_request": ("force_virtual_addressing",),
        **_SHARED,
    },
    "gs": {"token": ("access_token", "bearer_token", "storage_token"), **_SHARED},
}
_FLAGS = {"anonymous", "use_ssl", "allow_http", "virtual_hosted_style_request"}
_PUBLIC = re.compile("region|endpoint|base_url|scheme|anon|allow_http|ssl|virtual|skip_sig", re.I)
_URL = re.compile(r"([a-z][a-z0-9+.-]*)://", re.I)
# A secret key may hold a slash, so the user's part runs from "name:" to the "@", ports aside.
_USER = re.compile(
    r"(?<=://)(?:(?<=s3://)|(?![^\s/:@]*:\d+/))"
    r"(?:([^\s/:@]*):([^\s@]*)|([^\s/:@]+))@(?:[^\s/@]*@)*"
)
_QUERY = re.compile(r"(://[^\s?]*)\?([\w.%-]+=[^\s'\"]*)")


def scheme_of(path: str) -> str:
    """The URL's scheme in its usual spelling; empty for a plain path."""
    scheme = match[1].lower() if (match := _URL.match(path)) else ""
    return {"s3a": "s3", "s3n": "s3", "gcs": "gs"}.get(scheme, scheme)


def public(text: str) -> str:
    """The text without the user names, passwords and queries of its URLs."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def redact(text: str, storage_options: Options) -> str:
    """The text without any credential that the options, or a URL in the text, hold."""
    secrets = {
        form
        for key, value in _flatten(storage_options or {})
        if isinstance(value, str) and len(value) > 3 and not _PUBLIC.search(key)
        for form in (value, quote(value, safe=""), value.rpartition(" ")[2] or value)
    }
    text = public(text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def url_options(uri: str) -> dict[str, str]:
    """The settings in the URL itself, as in s3://key:secret@bucket/path?region=eu-west-1."""
    found = dict(parse_qsl(match[2])) if (match := _QUERY.search(uri)) else {}
    if match := _USER.search(uri):
        user = unquote(match[1] or match[3] or "")
        if user == "anonymous" and not match[2]:
            return found | {"anonymous": "true"}
        found |= {"username": user, "password": unquote(match[2] or "")}
    return found


def settings(storage_options: Options, uri: str) -> dict[str, Any]:
    """The options under our own names for S3 and GCS, and as given for other schemes."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    scheme = scheme_of(uri)
    if scheme not in _SPELLINGS:
        return {} if scheme in ("", "file") else dict(storage_options or {})
    spellings = _SPELLINGS[scheme]
    names = {other: name for name, others in spellings.items() for other in (name, *others)}
    found: dict[str, Any] = {}
    for key, value in [*url_options(uri).items(), *_flatten(storage_options or {})]:
        name = names.get(re.sub("^(aws|google)_", "", key.lower()))
        if name is None:
            raise ValueError(
                f"storage_options has the unknown key {key!r}. "
                f"For {scheme}:// the keys are {', '.join(spellings)}."
            )
        if value is not None:
            flag = str(value).lower() in ("true", "1", "yes", "on")
            found[name] = flag if name in _FLAGS else str(value)
    if ("access_key_id" in found) != ("secret_access_key" in found):
        raise ValueError("storage_options needs both access_key_id and secret_access_key")
    if scheme == "gs" and found.get("token") in ("anon", "google_default"):  # gcsfs's spellings
        found["anonymous"] = found.pop("token") == "anon"
    if scheme == "gs" and found.get("token", "").endswith((".json", "}")):
        raise ValueError(
            "token must be an access token; name a key file in GOOGLE_APPLICATION_CREDENTIALS"
        )
    if scheme == "s3":
        for name, variables in [
            ("endpoint", ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")),
            ("region", ("AWS_REGION", "AWS_DEFAULT_REGION")),
        ]:
            if value := next(filter(None, map(os.environ.get, variables)), None):
                found.setdefault(name, value)
        if "endpoint" in found:
            found.setdefault("region", "us-east-1")  # else clients ask AWS where the bucket is
    protocol = found.pop("scheme", "https" if found.pop("use_ssl", True) else "http")
    found.pop("allow_http", None)  # an http:// endpoint says as much
    if "endpoint" in found:
        endpoint = found["endpoint"].rstrip("/")
        found["endpoint"] = endpoint if "://" in endpoint else f"{protocol}://{endpoint}"
    return found


def lance_options(storage_options: Options, uri: str) -> dict[str, str] | None:
    """The options under the names of Rust's object_store, which Lance reads through."""
    found = settings(storage_options, uri)
    if scheme_of(uri) in _SPELLINGS:
        renamed = {"anonymous": "skip_signature"}
        prefix = "aws_"
        if scheme_of(uri) == "gs":
            renamed |= {"token": "storage_token", "endpoint": "base_url"}
            prefix = "google_"
        plain = found.get("endpoint", "").startswith("http://")
        found = {prefix + renamed.get(name, name): value for name, value in found.items()}
        if plain:
            found["allow_http"] = True
    return {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in found.items()} or None


def delta_options(storage_options: Options, uri: str) -> dict[str, str] | None:
    """The options as `deltalake` names them."""
    renamed = {"google_storage_token": "google_bearer_token", "aws_endpoint": "aws_endpoint_url"}
    options = lance_options(storage_options, uri)
    return options and {renamed.get(name, name): value for name, value in options.items()}


def _flatten(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every setting, those inside fsspec's `client_kwargs` and the like included."""
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _flatten(value)
        else:
            yield str(key), value
