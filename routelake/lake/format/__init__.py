"""The files of a lake: bytes in, records out. docs/format.md is their specification."""
