"""What each request does. The server and the simulator both call these functions."""
