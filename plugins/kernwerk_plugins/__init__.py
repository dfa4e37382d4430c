"""The built-in plugins, one package a subject. They reach the core through entry points, like any other."""
