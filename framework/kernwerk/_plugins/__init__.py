"""The command `kernwerk plugins`, and the YAML files that plugins bring."""
