"""Everything that is opened by path or URL."""

from rowdeal.sources.files.opening import open_paths

__all__ = ["open_paths"]
