"""The pytest plug-in. The `cuguard` command itself is a native program."""
