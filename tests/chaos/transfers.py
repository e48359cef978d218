"""Moves money between accounts in transactions."""

import random
import time
from contextlib import suppress

from chaos.history import Attempted, Concluded
from chaos.workloads import ACCOUNTS
from tuplegrid import Conflict, Entry, Full, OutcomeUnknown, Unavailable
from tuplegrid_space.keys import new_id
from tuplegrid_space.tasks import wait_for

_TICK_SECONDS = 0.1


class Account(Entry, index=("number",)):
    number: int
    balance: int
    version: int = 0

    def plus(self, amount):
        return Account(number=self.number, balance=self.balance + amount, version=self.version + 1)


class Transfers:
    def __init__(self, space, _name, _folder, record):
        self._space, self._record = space, record

    async def run(self, stopping):
        while not await wait_for(stopping, -time.monotonic() % _TICK_SECONDS):
            with suppress(Conflict, Full, Unavailable):
                async with self._space.transaction() as transaction:
                    await self._transfer(transaction)

    async def _transfer(self, transaction):
        first = round(time.monotonic() / _TICK_SECONDS)  # so that all clients race for one account
        payer, payee = [
            await transaction.take(Account.where(number=number % ACCOUNTS), timeout=0.2)
            for number in (first, first + random.randrange(1, ACCOUNTS))
        ]
        if not (payer and payee):
            return await transaction.abort()
        id, amount = new_id(), random.randint(1, 100)
        await transaction.write_many([payer.plus(-amount), payee.plus(amount)])
        self._record(Attempted, id=id, versions={each.number: each.version for each in (payer, payee)})
        try:
            await transaction.commit()
        except (Conflict, Full, Unavailable) as error:
            if not isinstance(error, OutcomeUnknown):
                self._record(Concluded, id=id, committed=False)
        else:
            self._record(Concluded, id=id, committed=True)
        return None
