"""The servers that suites start on loopback, and the client that times them."""
