"""The embedded nats-server: finding one, and running it."""
