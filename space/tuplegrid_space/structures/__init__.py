"""Structures that clients and handlers share by name."""
