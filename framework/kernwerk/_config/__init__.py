"""From constructors to config schemas, and from overrides to built components."""
