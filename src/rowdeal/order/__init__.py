"""Which row comes when. Numbers only: nothing here reads data."""

from rowdeal.order.orders import Order, Shuffle, Window, make_order

__all__ = ["Order", "Shuffle", "Window", "make_order"]
