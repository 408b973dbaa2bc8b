"""How a cell is stored in PostgreSQL, and every read of it. Writes live in `transactions`."""
