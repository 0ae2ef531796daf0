"""Routing replay in TRL. Users import it from `routelake.trl`."""
