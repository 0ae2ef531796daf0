"""R3 inside verl's default trainer. `routelake.plugins.verl` turns it on, and docs/verl.md describes it."""
