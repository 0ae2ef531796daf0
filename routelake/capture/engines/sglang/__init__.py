"""The SGLang plugin. Only `internals` imports SGLang."""
