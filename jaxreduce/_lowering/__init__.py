"""Where a call runs: platforms, partitioning, and the exchange of states between devices."""
