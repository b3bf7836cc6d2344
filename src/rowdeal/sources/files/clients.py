"""The stores behind URLs: S3 and GCS through pyarrow, and the rest through fsspec."""

import datetime
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs

from rowdeal.errors import DataError, need
from rowdeal.sources.files.remote import RemoteStore
from rowdeal.sources.files.storage import Options, public, scheme_of, settings, url_options
from rowdeal.sources.files.store import File

_CONNECT_SECONDS = 5
_SILENT_SECONDS = 20
_SETTLED_SECONDS = 3600  # more than a server's clock is off by
_KEPT_OBJECTS = 4096
# How fsspec's file systems name a version, best first.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "sha", "Content-MD5", "Digest")
_DATES = ("Last-Modified", "LastModified", "last_modified", "mtime", "modified", "created")


def remote_store(url: str, options: Options) -> RemoteStore:
    return (BucketStore if scheme_of(url) in ("s3", "gs") else FsspecStore)(url, options)


class _Bucket(NamedTuple):
    system: Any
    #: Opening an object costs a request; an open one holds no connection.
    objects: dict[str, pa.NativeFile]


class BucketStore(RemoteStore):
    def __init__(self, url: str, options: Options) -> None:
        self._settings = settings(options, url)
        super().__init__(self._settings)
        self._prefix = scheme_of(url) + "://"
        self._bucket = public(url).partition("://")[2].partition("/")[0]

    def _connect(self) -> _Bucket:
        given = self._settings
        protocol, _, endpoint = given.get("endpoint", "https://").partition("://")
        common = {
            "anonymous": given.get("anonymous", False),
            "endpoint_override": endpoint or None,
            "scheme": protocol,
        }
        if self._prefix == "gs://":
            expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=365)
            system = pyarrow.fs.GcsFileSystem(
                access_token=given.get("token"),
                credential_token_expiration=expiry if "token" in given else None,
                retry_time_limit=datetime.timedelta(seconds=1),
                **common,
            )
        else:
            system = pyarrow.fs.S3FileSystem(
                access_key=given.get("access_key_id"),
                secret_key=given.get("secret_access_key"),
                session_token=given.get("session_token"),
                region=given.get("region") or pyarrow.fs.resolve_s3_region(self._bucket),
                force_virtual_addressing=given.get("virtual_hosted_style_request", False),
                connect_timeout=_CONNECT_SECONDS,
                request_timeout=_SILENT_SECONDS,
                retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1),
                **common,
            )
        return _Bucket(system, {})

    def _object(self, path: str) -> pa.NativeFile:
        system, objects = self.client
        key = path.removeprefix(self._prefix)
        if "/" not in key:
            raise FileNotFoundError(key)  # a bucket
        opened = system.open_input_file(key)
        if len(objects) >= _KEPT_OBJECTS:
            objects.clear()
        objects[path] = opened
        return opened

    def _head(self, path: str) -> File:
        opened = self._object(path)
        about = opened.metadata()
        if not opened.size() and b"directory" in about.get("Content-Type", b""):
            raise FileNotFoundError(path)
        version = b":".join(about.get(key, b"") for key in ("ETag", "VersionId", "generation"))
        return File(path, opened.size(), version.decode().strip(":"))

    def _get(self, file: File, offset: int, size: int) -> bytes:
        opened = self.client.objects.get(file.path)
        opened = self._object(file.path) if opened is None else opened
        if opened.size() != file.size:
            raise self.changed(file)
        try:
            return opened.read_at(size, offset)
        except OSError:
            # A 404 whose text is longer than the range shows as a broken stream, so look again.
            self.client.objects.pop(file.path, None)
            raise

    def _dated(self, info: Any) -> File:
        # Whole seconds, since a listing may give more digits than an object's own header.
        return File(self._prefix + info.path, info.size, f"@{(info.mtime_ns or 0) // 10**9}")

    def _list(self, folder: str, recursive: bool) -> list[File]:
        selector = pyarrow.fs.FileSelector(folder.removeprefix(self._prefix), True, recursive)
        infos = self.client.system.get_file_info(selector)
        return [self._dated(info) for info in infos if info.is_file]

    def pin(self, files: Sequence[File], many: bool = False) -> list[File]:
        # The server dates each write, so an old date tells as much as a version.
        latest = time.time() - _SETTLED_SECONDS if many else 0
        settled = [f.stamp.startswith("@") and 0 < int(f.stamp[1:]) < latest for f in files]
        rest = iter(super().pin([f for f, old in zip(files, settled, strict=True) if not old]))
        return [file if old else next(rest) for file, old in zip(files, settled, strict=True)]

    def unchanged(self, file: File) -> bool:
        if not file.stamp.startswith("@"):
            return super().unchanged(file)
        key = file.path.removeprefix(self._prefix)
        info = self._request(self.client.system.get_file_info, key)
        return info.is_file and self._dated(info) == file


class FsspecStore(RemoteStore):
    def __init__(self, url: str, options: Options) -> None:
        self._settings = settings(options, url)
        super().__init__({"given": self._settings, "url": url_options(url)})
        self._url = url
        self._web = scheme_of(url) in ("http", "https")

    def _connect(self) -> Any:
        fsspec, options = need("fsspec", "url"), dict(self._settings)
        if self._web:
            aiohttp = need("aiohttp", "url")
            wait = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
            options["client_kwargs"] = {"timeout": wait} | options.get("client_kwargs", {})
        options |= {"skip_instance_cache": True, "use_listings_cache": False}
        return fsspec.core.url_to_fs(self._url, **options)[0]

    def _head(self, path: str) -> File:
        try:
            info = self.client.info(path)
        except FileNotFoundError as error:
            raise error.__cause__ or error from None  # over HTTP, every failure is "not found"
        if info["type"] == "directory":
            raise FileNotFoundError(path)
        if info.get("size") is None:
            raise DataError(f"the server does not give the size of {self.name(path)}. Download it.")
        version = next((info[key] for key in _VERSIONS + _DATES if info.get(key)), "")
        return File(path, info["size"], str(version))

    def _get(self, file: File, offset: int, size: int) -> bytes:
        data = self.client.cat_file(file.path, start=offset, end=offset + size)
        # A plain web server answers a range with the whole file.
        return data[offset : offset + size] if len(data) == file.size else data

    def _list(self, folder: str, recursive: bool) -> list[File]:
        if self._web:
            return []  # the links on a page are no listing
        infos = self.client.find(folder, maxdepth=None if recursive else 1, detail=True)
        skip = len(self.client._strip_protocol(folder).rstrip("/"))
        return [File(folder + name[skip:], info["size"], "@") for name, info in infos.items()]
