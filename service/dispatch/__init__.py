"""What each request does to a pool. The server and the simulator both go through here."""
