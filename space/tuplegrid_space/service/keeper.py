"""Keeps a connection to each space on a server, and does its upkeep."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from tuplegrid_space.address import Address
from tuplegrid_space.bucket import list_spaces
from tuplegrid_space.errors import NoSuchSpace, TuplegridError, Unavailable
from tuplegrid_space.link import Link
from tuplegrid_space.space import AsyncSpace
from tuplegrid_space.store import Store
from tuplegrid_space.sweeper import Sweeper
from tuplegrid_space.upkeep import tend

log = logging.getLogger("tuplegrid")

_PATIENCE = 5.0
_TEND_SECONDS, _SWEEP_SECONDS = 1.0, 15.0


class Keeper:
    def __init__(self, url: str | None, only: str | None = None) -> None:
        """With `only`, other spaces on the server are left alone."""
        self.spaces: dict[str, AsyncSpace] = {}
        self.has_all = False
        """The last look found which spaces there are, and could open each."""
        self._url = url
        self._only = only
        self._link: Link | None = None
        self._keeping: dict[str, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    @property
    def connected(self) -> bool:
        return bool(self._link and self._link.connected)

    async def run(self) -> None:
        complaint = ""
        try:
            while True:
                try:
                    await self.discover()
                    complaint = ""
                except Unavailable as error:
                    self.has_all = False
                    if complaint != (complaint := str(error)):
                        log.warning("%s", complaint)
                await asyncio.sleep(2)
        finally:
            await asyncio.gather(*map(self._drop, list(self.spaces)))
            if self._link:
                await self._link.close()

    async def discover(self) -> None:
        async with self._changing:
            self._link = self._link or await Link(Address.parse(self._url), _PATIENCE).open()
            names = [name for name in await list_spaces(self._link) if self._only in (None, name)]
            for name, space in list(self.spaces.items()):
                if name not in names or space.store.bucket.link.closed:
                    await self._drop(name)
        for name in names:
            with suppress(TuplegridError):  # one bad space must not hide the others
                await self.space(name, create=False)
        self.has_all = self.spaces.keys() >= set(names)

    async def space(self, name: str, *, create: bool) -> AsyncSpace:
        if self._only not in (None, name):
            raise NoSuchSpace(f"only the space {self._only!r} is served here")
        if name not in self.spaces:
            async with self._changing:
                if name not in self.spaces:
                    store = Store(name, self._url, create=create, patience=_PATIENCE)
                    self.spaces[name] = await AsyncSpace(store)
                    self._keeping[name] = asyncio.create_task(_keep(store))
        return self.spaces[name]

    async def _drop(self, name: str) -> None:
        self._keeping.pop(name).cancel()
        await self.spaces.pop(name).close()


async def _keep(store: Store) -> None:
    sweeper, swept_at = Sweeper(store), time.monotonic()
    while True:
        await asyncio.sleep(_TEND_SECONDS)
        try:
            await tend(store, await store.census())
            if time.monotonic() > swept_at + _SWEEP_SECONDS:
                swept_at = time.monotonic()
                await sweeper.sweep()
        except TuplegridError as error:
            log.debug("upkeep of %s: %s", store.bucket.space, error)
