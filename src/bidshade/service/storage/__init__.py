"""Service persistence: the store interface, its SQLite and Redis backends, stored records and migrations."""
