"""The ways to a nats-server: finding one, running it, or reaching that of a cluster."""
