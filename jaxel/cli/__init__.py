"""The `jaxel` command."""
