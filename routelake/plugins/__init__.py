"""The entry points that engines load in each of their processes. Without our option they import nothing more."""
