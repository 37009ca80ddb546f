"""The ready-made models, which `jaxel.models` lists."""
