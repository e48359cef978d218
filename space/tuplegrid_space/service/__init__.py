"""The space service: health, metrics, upkeep, the HTTP API and the dashboard. It keeps no state of its own."""
