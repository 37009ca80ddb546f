"""Reading a config, checking its settings, and loading the code and files that it names."""
