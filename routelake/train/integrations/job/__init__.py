"""What every trainer's integration shares: its settings, the run's life, fetching, and a step's metrics."""
