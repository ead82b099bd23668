"""What the scheduler does only for the requests that ask for it."""
