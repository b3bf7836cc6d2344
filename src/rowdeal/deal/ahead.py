"""Copying each batch to a device while the loop works on the one before it.

The loader's threads run many batches ahead, too many to keep in a device's memory.
"""

from collections.abc import Callable
from typing import Any

from rowdeal.deal.plan import Deal
from rowdeal.deal.prefetch import Prefetcher

#: send(batch) starts the copy, and gives a function that returns the batch on the device.
Send = Callable[[Any], Callable[[], Any]]


class Ahead(Prefetcher):
    def __init__(self, send: Send, *parts: Any) -> None:
        super().__init__(*parts)
        self._send = send
        self._sent: dict[tuple[Deal, int], Callable[[], Any] | Exception] = {}

    def take(self, deal: Deal, step: int) -> Any:
        sent, self._sent = self._sent, {}
        arrive = sent.get((deal, step)) or self._send(super().take(deal, step))
        if isinstance(arrive, Exception):
            raise arrive
        if (following := step + deal.steps.step) in deal.steps:
            try:
                self._sent[deal, following] = self._send(super().take(deal, following))
            except Exception as error:  # it belongs to the next step
                self._sent[deal, following] = error
        return arrive()

    def close(self) -> None:
        super().close()
        self._sent = {}
