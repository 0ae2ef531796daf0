"""The web app behind `routelake dashboard`. It imports no torch."""
