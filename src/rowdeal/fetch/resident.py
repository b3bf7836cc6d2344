"""The resident fetcher: the whole store is in memory, private or mapped."""

import threading

import numpy as np

from rowdeal.fetch.cache import Damaged
from rowdeal.fetch.disk_build import on_disk
from rowdeal.fetch.fetcher import Direct, Job
from rowdeal.fetch.fields import Allocate, Fetched
from rowdeal.fetch.mapped import MappedStore
from rowdeal.fetch.store import Cuts, Store


class Resident(Direct):
    """Gathers from a store that holds every row asked of it."""

    name = "resident"

    def __init__(self, job: Job, store: Store) -> None:
        super().__init__(job)
        self.store = store
        self._repairing = threading.Lock()

    def fetch(
        self, rows: np.ndarray, at: int, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        return self.fetch_for(self.job, rows, allocate, cuts)

    def fetch_for(
        self, job: Job, rows: np.ndarray, allocate: Allocate, cuts: Cuts | None = None
    ) -> list[Fetched]:
        """The fields that `job` wants, which is this fetcher's or one made by its `wanting`."""
        while True:
            store = self.store
            try:
                with job.meter.timing("gather"), store.guard():
                    return job.gather(store.locate(rows, allocate), rows, allocate, cuts)
            except Damaged:
                with self._repairing:
                    if self.store is store and isinstance(store, MappedStore):
                        store.disk.discard()
                        self.store = on_disk(job, lambda disk: MappedStore(disk, job))
