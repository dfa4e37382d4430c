"""The command `kernwerk plugins`: listing, checking and scaffolding."""
