"""The command `kernwerk plugins`."""
