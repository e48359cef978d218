from celery import Celery
from redis import Redis

from peers import REDIS

WORKER = "celery --app peers.with_celery worker --concurrency 2 --loglevel ERROR"
app = Celery(broker=REDIS)
results = Redis.from_url(REDIS)


@app.task
def first(entry):
    second.delay(entry)


@app.task
def second(entry):
    third.delay(entry)


@app.task
def third(entry):
    results.rpush("done", entry["n"])


def send(entries):
    for entry in entries:
        first.delay(entry)
