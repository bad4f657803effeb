"""The HTTP APIs of the gateway. Each turns a request into an answer, whole or as a stream."""
