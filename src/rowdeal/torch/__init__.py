"""Batches as PyTorch tensors, and a map-style data set."""

from rowdeal.errors import need

need("torch", "torch")

from rowdeal.torch.dataset import Dataset  # noqa: E402
from rowdeal.torch.loader import Loader  # noqa: E402

__all__ = ["Dataset", "Loader"]
