import uvloop
from redis.asyncio import Redis
from taskiq_redis import RedisStreamBroker

from peers import REDIS

WORKER = "taskiq worker peers.with_taskiq:broker --workers 2 --log-level ERROR"
broker = RedisStreamBroker(REDIS)
results = Redis.from_url(REDIS)
loop = uvloop.new_event_loop()


@broker.task
async def first(entry):
    await second.kiq(entry)


@broker.task
async def second(entry):
    await third.kiq(entry)


@broker.task
async def third(entry):
    await results.rpush("done", entry["n"])


def send(entries):
    async def send_all():
        for entry in entries:
            await first.kiq(entry)

    loop.run_until_complete(send_all())
