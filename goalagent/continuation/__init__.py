"""The continuation engine: durable executions, each a series of work and decision stages."""
