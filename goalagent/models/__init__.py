"""Language models: messages, one adapter for each API, retries and prices."""
