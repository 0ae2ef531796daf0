"""An adapter for each engine, which wires the recorder into it."""
