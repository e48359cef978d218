"""The tuple space: entries, templates and transactions, stored in a JetStream KV bucket.

Nothing is imported here, so that a handler process can use entries without loading a NATS client.
"""
