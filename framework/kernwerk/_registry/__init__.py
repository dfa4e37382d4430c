"""Finds the installed components, and builds one from a name, a `_target_` or an object."""
