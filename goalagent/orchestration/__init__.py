"""What turns goals into a governed tree: the budget ledger and the spawner."""
