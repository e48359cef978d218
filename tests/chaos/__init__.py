"""Three servers under load and faults, and a checker of what happened. See docs/faults.md."""
