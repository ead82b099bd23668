"""`octavo bench`: measuring speed, offline or against a server."""
