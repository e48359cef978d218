"""The Pipeline model, and the worker that runs one replica of one stage.

A worker is a supervisor, which talks to the space, and runner processes, which call the handler. So no
handler can stop a heartbeat, a timeout can always be enforced, and a crash is seen and blamed rightly.
"""
