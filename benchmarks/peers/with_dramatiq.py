import dramatiq
from dramatiq.brokers.redis import RedisBroker
from redis import Redis

from peers import REDIS

WORKER = "dramatiq peers.with_dramatiq --processes 2"
dramatiq.set_broker(RedisBroker(url=REDIS))
results = Redis.from_url(REDIS)


@dramatiq.actor
def first(entry):
    second.send(entry)


@dramatiq.actor
def second(entry):
    third.send(entry)


@dramatiq.actor
def third(entry):
    results.rpush("done", entry["n"])


def send(entries):
    for entry in entries:
        first.send(entry)
