"""HTTP, whatever the API: connections, keys, origins, responses and status routes."""
