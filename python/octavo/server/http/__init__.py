"""HTTP, whatever the API: connections, keys, origins, bodies and status routes."""
