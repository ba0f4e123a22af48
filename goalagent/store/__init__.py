"""Database access: connections, transactions, group commit and migrations. Each package owns its own queries."""
